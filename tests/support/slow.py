"""A pytest plugin that marks as `slow` all that `make quick` leaves out."""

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
    "training/test_host_weights.py::test_whatever_*",
    "training/test_lifetimes.py::test_folds_*",
    "training/test_lifetimes.py::test_the_collector_*",
    "training/test_telling.py::*_told*",
    "whole/test_checkpoints.py::test_a_resume_*",
    "whole/test_loops.py::test_across_hosts",
    "whole/test_loops.py::test_on_gloo",
    "whole/test_trials.py::test_coupling_is_found_*",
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
        seen.add(test)
