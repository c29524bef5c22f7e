"""A pytest plugin that marks what `make quick` leaves out as `slow`, and `make test` as `extra`."""

from fnmatch import fnmatch

import pytest

# Patterns for a test's file and name, below `tests/`.
SLOW = (
    # They start new interpreters, each of which takes seconds to import torch.
    "bench/*",
    "launcher/*",
    "checkpoint/*::test_a_last_write_that_fails_*",
    "cli/*::test_a_slow_loader_*",
    "cluster/test_hosts.py::*",
    "groups/test_kernel.py::*",
    "product/test_examples.py::*",
    "release/test_collectives.py::*",
    "release/*::test_workers_are_given_*",
    # They compile, start many processes, or repeat themselves to provoke a race.
    "*::test_*compile*",
    "*::test_sixteen_*",
    "cuda/*",
    "*::test_*_on_gpus_*",
    "checkpoint/*::test_a_kill_at_any_point_*",
    "checkpoint/test_rescue.py::test_a_replica_that_hangs_*",
    "checkpoint/*::test_any_plain_state_*",
    "checkpoint/*::test_each_hosts_folder_*",
    "checkpoint/*::test_weights_load_strictly_*",
    "checkpoint/*::test_with_loader_workers_*",
    # They train many models in one job, or wait for a deadline.
    "groups/*::test_a_host_that_leaves_*",
    "groups/*::test_a_member_that_stalls_*",
    "groups/*::test_closing_ends_an_asynchronous_*",
    "cluster/*::test_a_worker_that_never_starts_*",
    "cluster/*::test_the_doctor_reports_*",
    "peers/*::test_malformed_messages_*",
    "peers/test_stress.py::*",
    "sharding/*",
    "support/test_leaks.py::test_each_kind_*",
    "step/test_host_weights.py::test_whatever_*",
    "step/test_lifetimes.py::test_folds_*",
    "step/test_lifetimes.py::test_the_collector_*",
    "per_replica/test_telling.py::*_told*",
    "whole/test_checkpoints.py::test_a_resume_*",
    "whole/test_loops.py::test_across_hosts",
    "whole/test_loops.py::test_on_gloo",
    "whole/test_trials.py::test_the_result_is_*",
)

# Exceptions, so that every package has some quick tests.
QUICK = (
    "bench/*::test_bad_options_*",
    "bench/*::test_a_turn_is_*",
    "bench/*::test_times_have_*",
    "cluster/*::test_*host_files_*",
    "launcher/*::test_bad_commands_*",
    "launcher/*::test_output_comes_in_*",
    "sharding/*::test_a_replica_holds_only_*",
)

# Costly tests whose code another test also runs, as at another size. A `?` stands for a bracket.
EXTRA = (
    "bench/*::test_a_slow_link_*",
    "bench/*::test_profiling_is_timed_*",
    "bench/*::test_sharding_is_timed_*",
    "bench/*::test_trials_are_timed_*",
    "bench/*::test_the_profiling_benchmark_*",
    "check/*::test_a_summed_loss_exits_*",
    "cuda/*::test_a_steady_step_never_waits_*?aa?",
    "groups/*::test_the_kernel_is_clean_under_*",
    "integrations/*::test_a_checkpoint_resumes_at_another_size_*?all weights?",
    "launcher/*::test_a_failure_gets_one_short_report?killed-gloo?",
    "launcher/*::test_a_failure_gets_one_short_report?raises-gloo?",
    "launcher/*::test_a_failure_gets_one_short_report?stopped-shm?",
    "launcher/*::test_after_distribute_only_*?flags1?",
    "launcher/*::test_nothing_outlives_the_launcher?15?",
    "launcher/*::test_the_first_host_leaves_*",
    "product/*::test_the_demo_draws_*",
    "replicas/*::test_compiled_functions_use_*?processes?",
    "step/*::test_any_order_of_usual_*?2-*",
    "step/*::test_folds_that_share_*?by all?",
    "step/*::test_ordinary_loops?2?",
    "step/*::test_the_collector_may_run_*?postponed?",
    "step/*::test_the_collector_may_run_*?set by hand?",
    "whole/*::test_one_process_s_weights_*-2?",
    "whole/*::test_the_batches_and_draws_*?[25]?",
    "whole/*::test_the_result_is_one_process_s_*-2?",
)


def _matches(test, patterns):
    return any(fnmatch(test, f"tests/{pattern}") for pattern in patterns)


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    """Of a parametrized test, only the first case is quick."""
    seen = set()
    for item in items:
        test = item.nodeid.partition("[")[0]
        if test in seen or (_matches(test, SLOW) and not _matches(test, QUICK)):
            item.add_marker(pytest.mark.slow)
        if _matches(item.nodeid, EXTRA):
            item.add_marker(pytest.mark.slow)
            item.add_marker(pytest.mark.extra)
        seen.add(test)
