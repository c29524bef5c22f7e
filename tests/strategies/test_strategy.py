"""The public interface: its names, its collectives, and what it says to bad input."""

import math
import os

import pytest
import torch
import torch.distributed as dist
from torch import optim
from torch.utils.data import DataLoader, TensorDataset

import shoal
from shoal.base.errors import name_replicas
from shoal.cluster.machine import usable_cores
from shoal.groups import bootstrap, regions
from tests.support.harness import assert_all_raised, attempt, outcomes, run
from tests.support.models import Scalar, own, scalar, step, values


def test_only_these_names_are_exported():
    """Export little: `tests/release` shows that a released name can never be taken back."""
    assert sorted(shoal.__all__) == sorted(
        """InputContext MismatchError MultiWorkerMirroredStrategy OneDeviceStrategy ReplicaLostError
        ShoalError StallError Strategy SynchronousSGD auto_strategy launch ClusterSpec
        Aggregation CentralStorageStrategy Mirrored MirroredStrategy MirroredVariable PerReplica
        SyncOnReadVariable Synchronization Variable XLAStrategy
        naming replica_context Checkpointer CheckpointError allow
        AdaptiveSGD Algorithm DiLoCo GradientMonitor LocalSGD PairAveraging ParameterServerStrategy
        Replica StoreError SynchronousAveraging distribute get_strategy ShoalWarning""".split()  # noqa: SIM905
    )


def test_plain_python_is_a_job_of_one(capsys):
    strategy, model = shoal.auto_strategy(), Scalar()
    optimizer = optim.SGD(model.parameters(), 1)
    assert isinstance(strategy, shoal.OneDeviceStrategy)
    assert (strategy.num_replicas, strategy.replica_id, strategy.is_chief) == (1, 0, True)
    assert strategy.prepare(model, optimizer) == (model, optimizer)
    assert strategy.reduce("mean", values(1, 2), axis=0) == 1.5
    strategy.print("hello")
    assert capsys.readouterr().out == "hello\n"


@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_collectives(transport):
    def work(strategy):
        me = strategy.replica_id
        assert repr(strategy).endswith(f"{transport}>")
        tensor = values(me, -me)
        assert strategy.all_reduce(tensor, "max") is tensor
        assert tensor.tolist() == [2, 0]
        assert (strategy.any(me == 2), strategy.any(torch.tensor(False))) == (True, False)

        nest = {"a": (me, b"\x00\xff", None), 3: [torch.full((2,), me), "é", 1.5]}
        received = strategy.broadcast(nest if me else None, root=1)
        assert (received["a"], received[3][0].tolist()) == ((1, b"\x00\xff", None), [1, 1])
        assert strategy.consensus(received)
        assert not strategy.consensus(nest)
        assert not strategy.consensus(torch.zeros(1, dtype=torch.int32 if me else torch.float32))
        assert strategy.consensus(dict.fromkeys("ab" if me else "ba", values(1)))

        totals = strategy.reduce("sum", {"n": me, "x": me / 2 or 0, "t": torch.tensor(bool(me))})
        assert totals == {"n": 3, "x": 1.5, "t": 2}
        assert strategy.reduce("only_first_replica", 3 + 5 * me) == 3
        part = own(strategy, [0, 1, 2, 3], [4, 5], [])
        assert [strategy.reduce(op, part, axis=0) for op in ("sum", "mean")] == [15, 2.5]
        assert strategy.gather(part).tolist() == [0, 1, 2, 3, 4, 5]
        assert strategy.gather({"x": part[None]}, axis=1)["x"].shape == (1, 6)
        assert strategy.gather(["a"] * me) == ["a"] * 3
        assert strategy.weigh(torch.tensor(me)) == 3
        assert strategy.mean([3.0 * me or math.nan, values(3 * me or math.nan)]) == [5, 5]

    run(3, work, transport=transport)


@pytest.mark.parametrize(
    "call",
    [
        lambda s: s.reduce("sum", torch.ones(2 + s.replica_id)),
        lambda s: s.reduce("sum", {"ab"[s.replica_id]: 1}),
        lambda s: s.reduce(["sum", "mean"][s.replica_id], 1),
        lambda s: s.gather(torch.ones(1, 2 + s.replica_id)),
        lambda s: s.gather(torch.ones(1, dtype=[torch.float32, torch.int32][s.replica_id])),
        lambda s: s.broadcast(1, root=s.replica_id),
        lambda s: s.weigh(1) if s.is_chief else s.any(True),
    ],
)
def test_disagreement_is_an_error_on_every_replica(call):
    assert_all_raised(attempt(2, call), shoal.MismatchError, "replica 0", "replica 1")


def prepare_twice(strategy):
    strategy.prepare(strategy.prepare(Scalar()))


@pytest.mark.parametrize(
    ("call", "kind", "repair"),
    [
        (lambda s: s.all_reduce(values(1), "product"), ValueError, "Use 'sum'"),
        (lambda s: s.all_reduce(torch.tensor(1), "mean"), TypeError, "tensor.float()"),
        (lambda s: s.all_reduce(torch.tensor(1j), "max"), TypeError, "use 'sum'"),
        (lambda s: s.all_reduce(1), TypeError, "strategy.reduce"),
        (lambda s: s.reduce("max", 1), ValueError, "all_reduce"),
        (lambda s: s.reduce("sum", "text"), TypeError, "Pass tensors"),
        (lambda s: s.gather(torch.tensor(1)), ValueError, "reshape(1)"),
        (lambda s: s.broadcast(object()), TypeError, "Send tensors"),
        (lambda s: s.broadcast(1, root=1), ValueError, "from 0 to 0"),
        (lambda s: s.weigh(-1), ValueError, "0 or more"),
        (lambda s: s.weigh(values(1, 2)), TypeError, "mask.sum()"),
        (prepare_twice, ValueError, "each model once"),
        (
            lambda s: s.prepare(Scalar(), optim.SGD(Scalar().parameters())),
            ValueError,
            "model.parameters()",
        ),
        (lambda s: s.prepare(Scalar(), Scalar()), TypeError, "a call of its own"),
        (
            lambda s: s.prepare(optim.SGD(Scalar().parameters())),
            TypeError,
            "prepare(model, optimizer)",
        ),
        (lambda s: s.prepare(Scalar(), algorithm="sync"), TypeError, "SynchronousSGD()"),
        (lambda s: s.distribute_dataset(TensorDataset(values(1))), TypeError, "DataLoader(dataset"),
        (lambda s: s.distribute_dataset(iter([values(1)])), TypeError, "from_function"),
        (lambda s: s.distribute_dataset(DataLoader(range(3), None)), ValueError, "batch_size"),
        (lambda s: s.distribute_datasets_from_function([]), TypeError, "lambda context"),
        (lambda s: shoal.SynchronousSGD(reduction="avg"), ValueError, "'mean' or 'sum'"),
        (lambda s: shoal.auto_strategy(transport="mpi"), ValueError, "'gloo'"),
        (lambda s: shoal.auto_strategy(timeout=0), ValueError, "positive"),
        (lambda s: shoal.OneDeviceStrategy("gpu"), ValueError, "'cuda:0'"),
        (lambda s: shoal.launch(print, 0), ValueError, "at least 1"),
    ],
)
def test_bad_input_gets_the_repair(call, kind, repair):
    with pytest.raises(kind) as raised:
        call(shoal.OneDeviceStrategy("cpu"))
    assert repair in str(raised.value)


@pytest.mark.parametrize(
    ("variables", "phrase"),
    [
        ({"WORLD_SIZE": "2"}, "lacks RANK, MASTER_ADDR, MASTER_PORT"),
        ({"RANK": "x", "WORLD_SIZE": "2"}, "RANK must be a whole number"),
        (
            {"RANK": "2", "WORLD_SIZE": "2", "MASTER_ADDR": "localhost", "MASTER_PORT": "1"},
            "less than",
        ),
        ({"SHOAL_TIMEOUT": "soon"}, "SHOAL_TIMEOUT must be"),
    ],
)
def test_a_broken_environment_never_trains_alone(monkeypatch, variables, phrase):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=phrase):
        shoal.auto_strategy()


def one_step(strategy):
    model, optimizer = scalar(strategy)
    step(optimizer, model(own(strategy, [1], [3])).mean())
    return model.w.item(), strategy._replica.group.transport


@pytest.mark.parametrize("when", ["before", "after"])
def test_the_users_own_process_group_works(when, tmp_path):
    def work():
        if when == "before":
            rank = int(os.environ.pop("RANK"))
            os.environ.pop("WORLD_SIZE")
            dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=2)
        strategy = shoal.auto_strategy()
        if when == "after":
            dist.init_process_group("gloo")
        dist.all_reduce(total := values(1))
        return total.item(), *one_step(strategy)

    assert outcomes(2, work) == [(2, -2, "shm")] * 2


@pytest.mark.parametrize("fault", ["create", "open", "kernel"])
def test_all_fall_back_to_gloo_when_shared_memory_fails_on_one(fault):
    def fail(*_):
        raise OSError("no room")

    def work():
        if fault == "create":
            os.posix_fallocate = fail
        elif os.environ["RANK"] == "1":
            regions.open_memory, bootstrap.HAS_KERNEL = fail, fault != "kernel"
        with pytest.raises(shoal.ShoalError, match="Use 'auto'"):
            shoal.auto_strategy(transport="shm")
        return one_step(shoal.auto_strategy())

    assert outcomes(2, work) == [(-2, "gloo")] * 2


def test_a_replica_that_never_starts_is_named():
    results = outcomes(3, lambda: os.environ["RANK"] == "2" or shoal.auto_strategy(timeout=1))
    assert_all_raised(results[:2], shoal.StallError, "Replica 2 has been missing")


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({"a/b/cpu.max": "max 100000", "a/cpu.max": "400000 100000"}, 4),
        ({"cpu/c/cpu.cfs_quota_us": "150000", "cpu/c/cpu.cfs_period_us": "100000"}, 2),
        ({"cpu/c/cpu.cfs_quota_us": "-1", "cpu/c/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_usable_cores_follow_affinity_and_quota(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": "2:cpu,cpuacct:/c\n0::/a/b\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == cores


def test_replicas_are_named_in_runs():
    assert name_replicas([3]) == "replica 3"
    assert name_replicas([5, 0, 2, 1]) == "replicas 0-2, 5"
