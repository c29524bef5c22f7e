"""The benchmarks, and the examples that measure something, on tiny settings."""

import contextlib
import copy
import gzip
import importlib.util
import itertools
import json
import os
import re
import runpy
import subprocess
import sys
import time
from functools import partial
from unittest import mock

import psutil
import pytest
import torch
from typer.testing import CliRunner

import shoal
from shoal import bench
from shoal.bench import jobs, operations, steps, timing, training, whole_jobs, workloads
from shoal.bench.contenders import Contender, Setup
from shoal.bench.report import Comparisons, duration
from shoal.bench.runner import Runner
from tests.support.harness import ROOT, case, outcomes, run
from tests.support.namespaces import two_hosts
from tests.support.servers import on_cluster


def forked(fn, n, args=(), ps=0, synchronous=False):
    """`shoal.launch`, without the seconds that new interpreters take."""
    if not ps:
        results = outcomes(n, lambda: fn(*args))
        assert not any(isinstance(result, Exception) for result in results), results
        return results

    def on_worker(strategy):
        with mock.patch.object(Setup, "make_strategy", return_value=strategy):
            return fn(*args)

    return on_cluster(n, on_worker, ps, synchronous=synchronous)


@pytest.fixture
def invoke(monkeypatch):
    def invoke(words, briefly="--rounds 2 --seconds 0.001"):
        monkeypatch.setattr(shoal, "launch", partial(forked, synchronous="ps-sync" in words))
        words = f"{words} {briefly}".split()
        result = CliRunner().invoke(bench.app, words, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    return invoke


@pytest.mark.slow
def test_each_round_starts_with_the_next_contender():
    clock = iter(range(9))
    turns = timing.take_turns("abc", 3, lambda _: next(clock))
    assert turns == {"a": [0, 5, 7], "b": [1, 3, 8], "c": [2, 4, 6]}


@pytest.mark.slow
def test_collectives_are_timed_up_to_the_largest_size(invoke):
    output = invoke("collectives --max-bytes 4096")
    assert re.findall(r"\d+ \w*B", output) == ["4 B", "256 B", "4 KiB"] * 2  # Times, and speeds.


@pytest.mark.slow
def test_threads_are_timed_beside_ddp_and_with_nothing_to_do(invoke, monkeypatch):
    time_threads = steps._time_threads
    monkeypatch.setattr(steps, "_time_threads", lambda s, _, *a: time_threads(s, "small-mlp", *a))
    output = invoke("threads")
    for phrase in ("speed over DDP", "An empty run, taking turns", "An empty run, concurrent"):
        assert phrase in output


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        "--optimizer sgd --no-fuse --transport gloo",
        "--optimizer adam --algorithm pair --no-fuse --straggler 0.001",
        "--algorithm sma",
        "--algorithm adaptive:2",
        "--algorithm local:3 --straggler 0.001",
        "--algorithm diloco:2",
        "--algorithm ps --straggler 0.001",
        "--algorithm ps-sync --straggler 0.001",
        "--algorithm none",
    ],
)
def test_every_algorithm_is_measured_beside_ddp(invoke, options):
    output = json.loads(invoke(f"train --model small-mlp --no-memory --json {options}"))
    assert None not in (output["rounds"], output["seconds"])
    model = output["models"]["small-mlp"]
    assert model["global_batch_size"] == 64
    whole = [] if "--algorithm" in options else ["whole"]
    one = [] if "--straggler" in options else ["one"]
    assert list(model["contenders"]) == ["Shoal", *whole, "DDP", "limit", *one]
    for figures in model["contenders"].values():
        assert len(figures["step_seconds_by_round"]) == 2
    assert output["algorithm"] == [*re.findall(r"--algorithm (\S+)", options), "sync"][0]


@pytest.mark.slow
def test_the_figures_of_a_step_follow_from_its_rounds():
    def measure():
        rounds = {"Shoal": [1.0, 2.0, 6.0], "DDP": [4.0, 4.0, 6.0], "limit": [1.0, 1.0, 1.0]}
        rounds["whole"] = [2.0, 4.0, 12.0]
        with mock.patch.object(timing, "compare", return_value=rounds):
            return training.measure(Runner(2), Setup(), "small-mlp")

    ddp = forked(measure, 2)[0]["contenders"]["DDP"]
    assert (ddp["step_seconds"], ddp["samples_per_second"]) == (4, 16)
    assert ddp["shoal_speed_quartiles"] == [1.5, 2, 3]  # Of the ratios 4, 2 and 1.
    assert ddp["whole_speed_quartiles"] == [0.75, 1, 1.5]


@pytest.mark.slow
def test_tables_show_the_monitor_the_straggler_and_memory(invoke):
    output = invoke("train --model small-mlp --monitor-every 2 --straggler 0.001 --memory")
    for phrase in (
        "monitored",
        "every=2 adds",
        "samples a second",
        "added by training",
        "over DDP's",
    ):
        assert phrase in output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--optimizer lion", "Unknown optimizer 'lion'. Use one of sgd, momentum, adam, adamw"),
        ("--algorithm gossip", "Unknown algorithm"),
        ("--algorithm pair:4", "take a number of steps"),
        ("--algorithm local:0", "sync_every"),
        ("--algorithm local --monitor", "does not apply to local"),
        ("--compression zip", "Unknown compression"),
        ("--transport pigeon", "Unknown transport"),
        ("--model vgg", "Unknown model"),
        ("--model json:absent", "Cannot import"),
        ("--link 1gbit -n 3", "even"),
        ("--link 1gbit --algorithm ps", "one host"),
        ("--hosts 2 -n 3", "multiple of 2"),
        ("--link none --hosts 4 -n 4", "joins two hosts"),
        ("--hosts 2 --memory", "`--memory` does not apply"),
        ("--algorithm ps --device cuda", "measured on CPUs"),
        ("--straggler inf", "takes seconds"),
        ("-n 1", "2 or more"),
        ("--device tpu", "Unknown device"),
        ("--device cuda --hosts 2", "one host"),
        ("--local-batch-norm --algorithm pair", "does not apply to pair"),
    ],
)
def test_bad_options_are_refused_with_the_repair(invoke, options, message):
    with pytest.raises(ValueError, match=message):
        invoke(f"train {options}")


@pytest.mark.slow
def test_every_contender_takes_plain_pytorchs_step():
    def changes(strategy, workload, name, who):
        torch.manual_seed(0)
        model, x, y = workloads.build(workload)
        model, x = model.double(), 30 * x.double()  # So that clipping has something to do.
        plain, start = copy.deepcopy(model), model[0].weight.detach().clone()
        with mock.patch.object(workloads, "build", return_value=(model, x, y)):
            Contender(strategy, Setup(optimizer=name), workload, who)()
        torch.nn.functional.cross_entropy(plain(x), y).backward()
        if workload == "tabular":
            assert torch.nn.utils.clip_grad_norm_(plain.parameters(), 1) > 1
        {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}[name](plain.parameters(), 0.01).step()
        return [each[0].weight.detach() - start for each in (model, plain)]

    def check(strategy):
        torch.distributed.init_process_group("gloo")
        steps = ("small-mlp", "adam"), ("tabular", "sgd")
        for step, who in itertools.product(steps, ("Shoal", "whole", "DDP", "limit", "one")):
            with case((*step, who)):
                ours, expected = changes(strategy, *step, who)
                assert expected.abs().max() > 1e-7
                torch.testing.assert_close(ours, expected, rtol=1e-3, atol=1e-10)

    run(2, check)


@pytest.mark.slow
def test_one_process_has_every_row_and_core_and_only_for_its_turn():
    def measure(strategy):
        seen = set()

        def note(who):
            seen.add((who, torch.get_num_threads()))

        one = Contender(strategy, Setup(), "tabular", "one")
        one.trainee.model.register_forward_pre_hook(lambda _, args: note(len(args[0])))
        alone = timing.Solo(one)
        with mock.patch.object(timing, "usable_cores", return_value=8):
            timing.compare(strategy, {"all": lambda: note("all"), "one": alone}, 2, 1e-5)
        return seen

    assert run(2, measure) == [{("all", 1), (256, 2)}, {("all", 1)}]


@pytest.mark.slow
def test_each_loop_is_compared_with_each_peer(capsys):
    samples = {"a": [1.0] * 3, "b": [2.0] * 3, "DDP": [2.0, 4.0, 6.0], "one": [1.0] * 3}
    Comparisons("Steps", "model", {"m": samples}, {"a": "loop A", "b": "loop B"}).show()
    assert re.findall(r"loop \w|[\d.]+ \(.*?\)", capsys.readouterr().out) == [
        *("loop A", "4.00 (3.00-5.00)", "1.00 (1.00-1.00)"),
        *("loop B", "2.00 (1.50-2.50)", "0.50 (0.50-0.50)"),
    ]


@pytest.mark.slow
def test_with_no_algorithm_one_replica_can_train_alone():
    def train(strategy):
        if strategy.is_chief:
            Contender(strategy, Setup(algorithm="none"), "small-mlp", "Shoal")()
        return strategy.reduce("sum", 1)

    assert run(2, train) == [2, 2]


@pytest.mark.slow
def test_resnet50_has_the_published_size():
    with torch.device("meta"):
        model, _, _ = workloads.build("resnet50")
    assert sum(parameter.numel() for parameter in model.parameters()) == 25_557_032


@pytest.mark.slow
def test_resnet_is_resnet18_at_half_its_width():
    with torch.device("meta"):
        model, inputs, _ = workloads.build("resnet")
    layers = [each for each in model.modules() if isinstance(each, torch.nn.BatchNorm2d)]
    assert [layer.num_features for layer in layers] == sorted([32, 64, 128, 256] * 5)
    assert inputs.shape == (32, 3, 64, 64)


@pytest.mark.slow
def test_hosts_and_local_batch_norm_reach_the_contender():
    def train():
        setup = Setup(hosts=2, local_batch_norm=True)
        strategy = setup.make_strategy()
        rows = torch.tensor([[0.0], [2.0]]) + 10 * strategy.replica_id
        workload = torch.nn.BatchNorm1d(1, momentum=1), rows, torch.zeros(2).long()
        with mock.patch.object(workloads, "build", return_value=workload):
            contender = Contender(strategy, setup, "small-mlp", "Shoal")
        contender()
        return strategy._replica.group.spans_hosts, contender.trainee.model.running_mean.item()

    assert forked(train, 2) == [(True, 1), (True, 11)]


@pytest.mark.slow
def test_the_clock_is_read_only_when_the_gpu_is_idle(monkeypatch):
    clock = mock.Mock(now=0, queued=0)

    def queue_two_seconds():
        clock.queued += 2

    def synchronize(_):
        clock.now, clock.queued = clock.now + clock.queued, 0

    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    monkeypatch.setattr(timing, "time", mock.Mock(perf_counter=lambda: clock.now))
    strategy = mock.Mock(device=torch.device("cuda", 0), all_reduce=lambda tensor, _: tensor)
    contenders = {"it": queue_two_seconds}
    queue_two_seconds()
    assert timing.compare(strategy, contenders, 1, 5) == {"it": [2]}
    assert timing.compare_in_windows(strategy, contenders, ["it"], 1, 0) == {"it": [2]}


@pytest.mark.slow
def test_a_model_can_come_from_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "own_workload.py").write_text(
        "import torch\n"
        "def good(): return torch.nn.Linear(3, 2), torch.ones(5, 3), torch.zeros(5).long()\n"
        "def bad(): return torch.nn.Linear(3, 2)\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    assert workloads.build("own_workload:good")[1].shape == (5, 3)
    with pytest.raises(ValueError, match="return model, inputs, targets"):
        workloads.build("own_workload:bad")


def test_a_turn_is_whole_periods():
    def count_steps(strategy):
        contender = Contender(strategy, Setup(algorithm="local:5"), "small-mlp", "Shoal")
        with mock.patch.object(contender, "trainee") as step:
            contender()
        return step.call_count

    assert run(2, count_steps) == [5, 5]


@pytest.mark.slow
def test_only_replicas_that_wait_for_each_other_agree_on_the_end_of_a_window():
    def count_calls(strategy, independent):
        call = mock.Mock(side_effect=lambda: time.sleep(0.005 * strategy.replica_id))
        with mock.patch.object(strategy, "any", wraps=strategy.any) as votes:
            timing.compare_in_windows(strategy, {"it": call}, independent, 1, 0.02)
        return call.call_count, votes.call_count

    fast, slow = run(2, count_calls, [])
    assert fast == slow
    assert [votes for _, votes in run(2, count_calls, ["it"])] == [0, 0]


@pytest.mark.slow
def test_a_distributed_loader_is_timed_beside_the_plain_one(invoke):
    output = invoke("loader --rows 2", briefly="--rounds 1")
    assert all(words in output for words in ("speed over plain", "images", "padded text"))


@pytest.mark.extra
def test_trials_are_timed_on_models_from_transformers(invoke):
    output = invoke("trials --starts 1 --layers 1 --width 24")
    assert all(words in output for words in ("Trials add", "speed over no cache"))


@pytest.mark.slow
def test_masks_are_timed_beside_torch_s(invoke):
    assert "speed over torch" in invoke("masks", briefly="--rounds 1 --seconds 0.001")


@pytest.mark.slow
def test_embeddings_are_timed_by_size_and_rows_touched(invoke):
    words = "embedding --rows 10 --rows 1000 --touched 3"
    timed = json.loads(invoke(f"{words} --json"))["steps"]
    assert [(step["rows"], step["touched"]) for step in timed] == [(10, 3), (1000, 3)]
    assert "1,000 rows" in invoke(words)


@pytest.mark.parametrize(
    ("seconds", "text"),
    [
        (8.5e-7, "850 ns"),
        (1.616e-6, "1.62 µs"),
        (9.997e-4, "1.00 ms"),
        (0.01, "10.0 ms"),
        (0.1595672, "160 ms"),
        (1234, "1,230 s"),
    ],
)
def test_times_have_three_figures_in_a_unit_that_suits_them(seconds, text):
    assert duration(seconds) == text


@pytest.mark.slow
def test_the_larger_workloads_are_ten_times_the_smaller():
    with torch.device("meta"):
        wide, huge, some, many = (
            [parameter.numel() for parameter in workloads.build(name)[0].parameters()]
            for name in ("wide-mlp", "huge-mlp", "some-tensors", "many-tensors")
        )
    assert sum(huge) == pytest.approx(10 * sum(wide), rel=0.001)
    assert (len(some), len(many)) == (200, 2000)


@pytest.mark.slow
def test_each_of_many_tensors_has_a_healthy_gradient():
    model, inputs, targets = workloads.build("many-tensors")
    torch.nn.functional.cross_entropy(model(inputs), targets).backward()
    assert all(1e-4 < parameter.grad.norm() < 10 for parameter in model.parameters())


@pytest.mark.slow
def test_added_memory_is_the_highest_sample_less_the_one_before_the_model():
    def measure():
        samples = [mock.Mock(pss=size) for size in (500, 600, 900, *[700] * 8)]
        with mock.patch.object(psutil.Process, "memory_full_info", side_effect=samples):
            return training.measure_memory(Setup(), "small-mlp", "Shoal")

    measured = forked(measure, 2)[0]
    assert (measured["memory_bytes"], measured["added_memory_bytes"]) == (2 * 900, 2 * 400)


@pytest.mark.slow
def test_saving_is_timed_three_ways_and_leaves_no_file(invoke, tmp_path):
    output = invoke(f"save --megabytes 1 --folder {tmp_path}", "--rounds 1")
    for phrase in ("speed over torch.save", "speed over blocking", "copies of the state"):
        assert phrase in output
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_checkpoints_are_timed_with_more_layers_and_more_steps(invoke):
    output = invoke("checkpoints --layers 2 --kept 3", "--rounds 1")
    assert re.search(r"2 layers.*20 layers.*3 steps kept.*save.*restore", output, re.DOTALL)


@pytest.mark.extra
def test_sharding_is_timed_beside_fsdp_and_weighed_five_ways(invoke):
    output = invoke("shard -n 2 --width 16", "--rounds 1 --seconds 0.001")
    assert re.search(r"speed over FSDP2.*after a step.*whole.*DDP.*one process", output, re.DOTALL)


@pytest.mark.slow
def test_a_soak_crosses_epochs_and_ends_at_its_last_step(invoke, tmp_path):
    output = invoke(f"soak --steps 205 --plot-file {tmp_path / 'soak.svg'}", "")
    assert re.search(r"after warm-up\W+22\b.*at the end\W+205\b.*bytes a step", output, re.DOTALL)
    assert "warm-up" in (tmp_path / "soak.svg").read_text()


@pytest.mark.slow
def test_a_soak_of_many_models_has_a_row_for_each_loop(invoke):
    output = invoke("soak --models 2", "")
    assert re.search(r"descriptors.*prepare.*PairAveraging.*distribute", output, re.DOTALL)


@pytest.mark.extra
def test_profiling_is_timed_beside_its_absence(invoke):
    output = invoke("profile --model small-mlp --rounds 1 --seconds 0.001", "")
    assert re.search(r"profiled.*plain.*speed over plain.*small-mlp", output, re.DOTALL)


@pytest.mark.extra
def test_the_profiling_benchmark_finds_the_recorded_functions(tmp_path):
    code = "from shoal.bench.steps import _timed_functions as f; print(len(f()))"
    profiling = os.environ | {"SHOAL_PROFILE": str(tmp_path)}
    assert int(subprocess.check_output([sys.executable, "-c", code], env=profiling)) > 0
    assert not steps._timed_functions()


@pytest.mark.extra
def test_a_slow_link_carries_the_model_once_a_step(invoke):
    with two_hosts():  # Skips where namespaces cannot be made.
        output = json.loads(invoke("train --model small-mlp --link 1gbit --json"))
    model = output["models"]["small-mlp"]
    sent = {who: each["sent_bytes_per_step"] for who, each in model["contenders"].items()}
    assert sent["Shoal"] == pytest.approx(model["model_bytes"], rel=0.25)
    assert sent["limit"] < 0.1 * model["model_bytes"]


@pytest.mark.slow
def test_a_restart_is_reported_with_its_quartiles(invoke, monkeypatch):
    seconds = {"Shoal": [1.0, 2.0, 3.0], "torchrun": [2.0, 4.0, 6.0]}

    def recover(who, replicas, victim):
        return {whole_jobs._COLD: 10.0, whole_jobs._KILL: seconds[who][victim]}

    monkeypatch.setattr(whole_jobs, "_recover", recover)
    output = invoke("restart -n 3 --rounds 3", "")
    assert "2.00 s (1.50 s-2.50 s)" in output
    assert "0.20 (0.15-0.25)" in output
    assert re.search(r"speed over torchrun.*after a kill\W+2.00", output, re.DOTALL)


@pytest.mark.slow
def test_being_ready_to_save_is_timed_in_both_loops(invoke):
    output = invoke("ready --model small-mlp --steps 3", "")
    assert re.search(r"being ready.*per-replica.*whole-batch", output, re.DOTALL)


@pytest.mark.slow
def test_a_start_is_compared_with_one_plain_process(invoke, monkeypatch):
    spans = {"Shoal": 2.2, "DDP": 4.4, "one process": 2.0}
    monkeypatch.setattr(whole_jobs, "_epoch", lambda who, *_: {"launch to first step": spans[who]})
    assert "Time over that of one process: 1.10 (1.10-1.10)" in invoke("start --rounds 3", "")


@pytest.mark.slow
def test_an_epoch_is_timed_within_its_job(monkeypatch, tmp_path):
    def run_script():
        with contextlib.chdir(tmp_path):
            runpy.run_path("train.py")

    @contextlib.contextmanager
    def running(words, replicas, files):  # On forked workers, as launchers take seconds to start.
        for name, content in files.items():
            (tmp_path / name).write_bytes(content)
        assert (b"shoal" in files["train.py"]) != ("torch.distributed.run" in words)
        for earlier in tmp_path.glob("times-*"):
            earlier.unlink()
        job = mock.Mock(folder=tmp_path, launched_at=time.time())
        forked(run_script, replicas)
        yield job

    monkeypatch.setattr(whole_jobs, "running", running)
    first_step, alone, whole = whole_jobs.epoch(rounds=1, rows=130).cases.values()
    assert list(whole) == ["Shoal", "DDP"]
    for name, (seconds,) in whole.items():
        assert 0 < first_step[name][0] < seconds
        assert 0 < alone[name][0] < seconds


@pytest.mark.slow
def test_an_epoch_takes_only_an_mlp(invoke):
    with pytest.raises(ValueError, match="Use one of small-mlp, wide-mlp, huge-mlp"):
        invoke("epoch --model transformer", "")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "seconds", "message"),
    [("exit('broken')", 60, r"exit status 1\):\nbroken"), ("import time; time.sleep(9)", 0, "0 s")],
)
def test_a_job_that_fails_or_overruns_is_reported_and_ended(code, seconds, message):
    with (
        jobs.running([sys.executable, "-c", code], 1, {}) as job,
        pytest.raises(shoal.ShoalError, match=message),
    ):
        job.finish(seconds)
    assert job.launcher.returncode is not None
    assert not job.folder.exists()


needs_mpi = pytest.mark.skipif(not importlib.util.find_spec("mpi4py"), reason="needs mpi4py")


@pytest.mark.slow
@needs_mpi
def test_mpi_takes_turns_with_shoal_and_gloo(invoke):
    output = invoke("collectives --mpi --max-bytes 4")
    for phrase in (operations.find_mpi()[0], "4 B", "speed over Gloo", "speed over MPI"):
        assert phrase in output


@pytest.mark.slow
def test_mpi_is_timed_only_if_it_counts_every_replica():
    def measure(counted):
        mpi4py = mock.Mock()
        mpi4py.MPI.COMM_WORLD.size = counted
        with mock.patch.dict(sys.modules, mpi4py=mpi4py):
            samples = operations._time_all_reduces(Runner(2), 4, with_mpi=True)
        return list(samples["4 B"]), mpi4py.MPI.COMM_WORLD.Allreduce.called

    assert forked(measure, 2, (2,)) == [(["Shoal", "Gloo", "MPI"], True)] * 2
    with pytest.raises(shoal.ShoalError, match="different libraries"):
        measure(1)


@pytest.mark.slow
@needs_mpi
def test_without_mpiexec_the_error_has_the_repair(invoke, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda *_, **__: None)
    with pytest.raises(shoal.ShoalError, match=r"no mpiexec.*pip install"):
        invoke("collectives --mpi")


@pytest.mark.slow
def test_without_mpi4py_the_error_has_the_repair(invoke, monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(shoal.ShoalError, match="pip install mpi4py"):
        invoke("collectives --mpi")


@pytest.fixture
def measured(invoke, monkeypatch, tmp_path):
    """Stands in for the job of `collectives`, in an empty working directory."""
    result = {"Shoal": [1e-6, 2e-6], "Gloo": [3e-4, 5e-4]}
    launch = mock.Mock(return_value={"4 B": result})
    monkeypatch.setattr(Runner, "launch", launch)
    monkeypatch.chdir(tmp_path)
    return launch


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "files"),
    [
        ("collectives", []),
        ("--plot collectives", ["shoal-bench.png"]),
        ("collectives --plot", ["shoal-bench.png"]),
        ("--plot-file a.svg collectives --plot", ["a.svg"]),
        ("collectives --plot-file a.png", ["a.png"]),
    ],
)
def test_plot_options_stand_before_or_after_the_command(invoke, measured, tmp_path, words, files):
    invoke(words)
    assert [file.name for file in tmp_path.iterdir() if file.stat().st_size] == files


@pytest.mark.slow
def test_plot_alone_draws_the_standard_comparisons(invoke, measured, monkeypatch, tmp_path):
    chart = Comparisons("A training step", "model", {"small-mlp": {"it": [1]}})
    monkeypatch.setattr(bench, "train", lambda: chart)
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    invoke("--plot-file all.svg", "")
    for phrase in ("All-reduce on 2 replicas", "over Gloo", "quartiles", "A training step"):
        assert phrase in (tmp_path / "all.svg").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "message"),
    [("a.pdf", ".png or .svg"), ("absent/a.png", "Cannot write"), ("a.png", "pip install matp")],
)
def test_a_plot_that_cannot_be_drawn_fails_before_measuring(
    invoke, measured, monkeypatch, tmp_path, file, message
):
    monkeypatch.delitem(sys.modules, "shoal.bench.figure", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib.axes", None)
    with pytest.raises((ValueError, shoal.ShoalError), match=message):
        invoke(f"collectives --plot-file {file}")
    assert not measured.called
    assert not list(tmp_path.iterdir())


def example(name, *words):
    """Run an example here, and return what it printed."""
    with mock.patch("sys.argv", ["", *map(str, words)]), mock.patch("builtins.print") as printed:
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    return [call.args[0] for call in printed.call_args_list]


@pytest.mark.slow
def test_the_convergence_table_has_a_row_for_each_algorithm_among_peers(tmp_path):
    labels = torch.arange(600, dtype=torch.uint8) % 2
    pixels = (labels * 255).repeat_interleave(784)
    for part in ("train", "t10k"):
        for name, header, values in (("images-idx3", 16, pixels), ("labels-idx1", 8, labels)):
            content = gzip.compress(bytes(header) + values.numpy().tobytes())
            (tmp_path / f"{part}-{name}-ubyte.gz").write_bytes(content)

    def on_replica(_):
        def launch(fn, n, args, ps=0):  # This process is a replica already.
            return [[] if ps else fn(*args)]

        with mock.patch.object(shoal, "launch", launch):
            return example("convergence.py", "--data", tmp_path, "--epochs", 4)

    rows = [line.split()[:2] for line in run(2, on_replica)[0][1:]]
    assert rows == [
        [name, "1.0000"] for name in ["sync", "pair", "sma", "adaptive", "local", "diloco"]
    ]


@pytest.mark.slow
def test_the_convergence_script_says_where_to_get_its_data(tmp_path):
    with pytest.raises(SystemExit, match="apt-get install dataset-fashion-mnist"):
        example("convergence.py", "--data", tmp_path)


@pytest.mark.slow
def test_the_batch_grows_with_the_noise_scale(tmp_path):
    words = "growing_batch.py", "--epochs", 3, "--folder", tmp_path
    *lines, accuracy = run(2, lambda _: example(*words))[0]
    sizes = [int(size) for size in re.findall(r"batch +(\d+) on 2", str(lines))]
    assert sizes == sorted(sizes)
    assert sizes[-1] > sizes[0]
    assert accuracy.startswith("accuracy: 9")
