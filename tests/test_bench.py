"""The benchmarks, and the examples that measure something, on tiny settings."""

import gzip
import json
import runpy
import sys
import time
from unittest import mock

import pytest
import torch
from harness import ROOT, outcomes, run
from test_parameter_server import on_cluster
from typer.testing import CliRunner

import shoal
from shoal.cli import bench
from shoal.cli.bench import collectives, embedding, timing, training, workloads
from shoal.cli.bench.contender import Contender
from shoal.cli.bench.setup import OPTIMIZERS, Setup

case = pytest.mark.case


def forked(fn, n, args=(), ps=0):
    """`shoal.launch`, without the seconds that new interpreters take."""
    if not ps:
        results = outcomes(n, lambda: fn(*args))
        assert not any(isinstance(result, Exception) for result in results), results
        return results

    def on_worker(strategy):
        with (
            mock.patch.object(Setup, "make_strategy", return_value=strategy),
            mock.patch.object(embedding, "ParameterServerStrategy", return_value=strategy),
        ):
            return fn(*args)

    return on_cluster(n, on_worker, ps, synchronous=getattr(args[0], "algorithm", "") == "ps-sync")


@pytest.fixture
def invoke(monkeypatch):
    monkeypatch.setattr(bench, "launch", forked)

    def invoke(words):
        words = f"{words} --rounds 2 --seconds 0.001".split()
        result = CliRunner().invoke(bench.app, words, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    return invoke


def test_the_benchmarks_time_every_contender():
    sizes, _ = run(2, lambda _: collectives.measure(256, 2, 0.001))
    result, _ = run(2, lambda _: training.measure(Setup("small-mlp"), 2, 0.001))
    assert list(sizes) == ["4 B", "256 B"]
    rounds = {name: len(times) for name, times in result.step.seconds.items()}
    assert rounds == {"Shoal": 2, "DDP": 2, "limit": 2}


@case("STORE-8")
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
    model = output["models"]["small-mlp"]
    assert model["global_batch_size"] == 64
    assert list(model["contenders"]) == ["Shoal", "DDP", "limit"]
    for figures in model["contenders"].values():
        assert figures["samples_per_second"] * figures["step_seconds"] == pytest.approx(64)


def test_tables_show_the_monitor_the_straggler_and_memory(invoke):
    output = invoke("train --model small-mlp --monitor-every 2 --straggler 0.001 --memory")
    for phrase in ("monitored", "every=2 adds", "Samples a second", "PSS"):
        assert phrase in output


@case("STORE-8")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--optimizer lion", "Unknown optimizer 'lion'. Use one of sgd, adam, adamw"),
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
    ],
)
def test_bad_options_are_refused_with_the_repair(invoke, options, message):
    with pytest.raises(ValueError, match=message):
        invoke(f"train {options}")


@case("STORE-8")
def test_sgd_and_adam_run_at_one_hundredth():
    def describe(_):
        made = [OPTIMIZERS[name](torch.nn.Linear(1, 1).parameters()) for name in ("sgd", "adam")]
        return [(type(each).__name__, each.defaults["lr"]) for each in made]

    assert run(1, describe) == [[("SGD", 0.01), ("Adam", 0.01)]]


@case("STORE-8")
def test_with_no_algorithm_one_replica_can_train_alone():
    def train(strategy):
        if strategy.is_chief:
            Contender(strategy, Setup(algorithm="none"), "Shoal")()
        return strategy.reduce("sum", 1)

    assert run(2, train) == [2, 2]


@case("STORE-8")
def test_resnet50_has_the_published_size():
    with torch.device("meta"):
        model, _, _ = workloads.build("resnet50")
    assert sum(parameter.numel() for parameter in model.parameters()) == 25_557_032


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
        contender = Contender(strategy, Setup(algorithm="local:5"), "Shoal")
        with mock.patch.object(contender, "step") as step:
            contender()
        return step.call_count

    assert run(2, count_steps) == [5, 5]


def test_only_replicas_that_wait_for_each_other_agree_on_the_end_of_a_window():
    def count_calls(strategy, independent):
        call = mock.Mock(side_effect=lambda: time.sleep(0.005 * strategy.replica_id))
        with mock.patch.object(strategy, "any", wraps=strategy.any) as votes:
            timing.compare_in_windows(strategy, {"it": call}, independent, 1, 0.02)
        return call.call_count, votes.call_count

    fast, slow = run(2, count_calls, [])
    assert fast == slow
    assert [votes for _, votes in run(2, count_calls, ["it"])] == [0, 0]


def test_embeddings_are_timed_by_size_and_rows_touched(invoke):
    words = "embedding --rows 10 --rows 1000 --touched 3"
    steps = json.loads(invoke(f"{words} --json"))["steps"]
    assert [(step["rows"], step["touched"]) for step in steps] == [(10, 3), (1000, 3)]
    assert "1,000 rows" in invoke(words)


def example(name, *words):
    """Run an example here, and return what it printed."""
    with mock.patch("sys.argv", ["", *map(str, words)]), mock.patch("builtins.print") as printed:
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    return [call.args[0] for call in printed.call_args_list]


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


def test_the_convergence_script_says_where_to_get_its_data(tmp_path):
    with pytest.raises(SystemExit, match="apt-get install dataset-fashion-mnist"):
        example("convergence.py", "--data", tmp_path)


def test_the_batch_grows_with_the_noise_scale():
    *epochs, accuracy = run(2, lambda _: example("growing_batch.py", "--epochs", 4))[0]
    sizes = [int(line.split("batch")[1].split(",")[0]) for line in epochs]
    assert sizes == sorted(sizes)
    assert sizes[-1] > sizes[0]
    assert accuracy.startswith("accuracy: 9")
