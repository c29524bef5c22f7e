"""A sharded job's checkpoints: any job restores them, and it restores any job's."""

import json
import os
import resource
import signal
import threading
from functools import partial

import pytest
import torch
from torch import optim
from torch.testing import assert_close

import shoal
from shoal.checkpoint import sharded_restore, sharded_save
from shoal.checkpoint.format import layout
from shoal.checkpoint.group import CheckpointGroup
from tests.support.harness import Died, attempt, case, run
from tests.support.resumable import Log, contents, steps_in
from tests.support.sharded_resumable import Run, build, one_process, weights_in

assert_near = partial(assert_close, rtol=0, atol=1e-12)
assert_same = partial(assert_close, rtol=0, atol=0)


class Factored(optim.Optimizer):
    """Its state has other shapes than the parameters, and not all of that has their rows."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            if p.grad is not None and p.ndim == 2:
                state = self.state[p]
                for name, axis in ("columns", 0), ("rows", 1):
                    squares = p.grad.square().sum(axis, keepdim=True)
                    state[name] = (squares + state.get(name, 1)).sqrt()
                p -= self.defaults["lr"] * p.grad / state["rows"] / state["columns"]


def alone(folder, **options):
    return Run(shoal.OneDeviceStrategy("cpu"), folder, **options)


def in_small_pieces():
    """So that tensors span rounds, and lanes have several files."""
    CheckpointGroup.round_bytes, layout.FILE_BYTES = 300, 400


@pytest.mark.slow
def test_resuming_at_any_size_sharded_or_not_equals_one_process(tmp_path):
    def job(strategy, legs):
        in_small_pieces()
        for shard, until in legs:
            resumed = Run(strategy, tmp_path, shard=shard, seed=until).restore()
            assert resumed.step == until - 1
            weights = resumed.train(until).weights()
        return weights

    first = alone(tmp_path).train(1).weights()
    assert not torch.equal(first["gate.bias"], build().gate.bias)
    assert_near(run(3, job, [(True, 2)])[0], one_process(2))
    assert_near(run(2, job, [(True, 3), (False, 4), (True, 5)])[0], one_process(5))
    weights = run(4, job, [(True, 6)], transport="gloo")[0]
    assert_same(weights_in(tmp_path / "step-000000006"), weights)
    build().load_state_dict(weights_in(tmp_path / "step-000000006"), strict=True)
    assert_near(alone(tmp_path, seed=7).restore().train(7).weights(), one_process(7))
    manifests = [tmp_path / name / "manifest.json" for name in contents(tmp_path)]
    assert [json.loads(path.read_text())["format"] for path in manifests] == [2, 2, 1]


@pytest.mark.slow
def test_resuming_at_the_same_size_changes_no_bit(tmp_path):
    cases = {
        "one folder": ("000", {}),
        "in the background": ("000", {"background": True}),
        "two hosts": ("011", {}),
        "three hosts, in the background": ("012", {"background": True}),
        "state by row and by column": ("000", {"kind": Factored}),
    }

    def job(strategy):
        in_small_pieces()
        for name, (hosts, options) in cases.items():
            with case(name):
                folder = tmp_path / name / hosts[strategy.replica_id]
                unbroken = Run(strategy, folder, every=2, **options).train(3).weights()
                resumed = Run(strategy, folder, every=2, seed=1, **options).restore()
                assert resumed.step == 2
                assert_same(resumed.train(3).weights(), unbroken)

    run(3, job)
    for folder in tmp_path.glob("*hosts*/*"):  # Any one disk is enough.
        assert steps_in(folder) == [2]
        assert_near(alone(folder, seed=1).restore().train(3).weights(), one_process(3))


@pytest.mark.slow
def test_replicas_write_and_read_only_their_part(tmp_path):
    def job(strategy):
        in_small_pieces()
        sent, written, read = [], [], []

        def spy(owner, name, note):
            method = getattr(owner, name)
            setattr(owner, name, lambda self, *args: note(*args) or method(self, *args))

        spy(CheckpointGroup, "exchange", lambda buffers, _: sent.append(sum(map(len, buffers))))
        spy(sharded_save.Part, "append", lambda _, data: written.append(len(data)))
        take = sharded_restore._rows
        sharded_restore._rows = lambda *args: read.append((rows := take(*args)).nbytes) or rows
        saved = Run(strategy, tmp_path).train(1)
        assert max(sent) <= CheckpointGroup.round_bytes
        sent.clear()
        saved.restore()
        assert not sent
        held = [*saved.model.state_dict().values()]
        held += [each for state in saved.optimizer.state.values() for each in state.values()]
        assert sum(read) == sum(t.to_local().nbytes for t in held if hasattr(t, "to_local"))
        return sum(written)

    written = run(3, job)
    assert max(written) < 1.1 * min(written)


@pytest.mark.slow
def test_other_shards_come_back_as_shards_and_drifted_weights_as_their_mean(tmp_path):
    class Average(Log):
        def __init__(self, model):
            self.batches = [each.detach().clone() for each in model.blocks.parameters()]

    def job(strategy):
        model = strategy.prepare(build(), shard=True)
        norm = model.head.weight.detach().norm()
        saved = {"average": Average(model), "lazy": Average(model), "norm": Log()}
        saved["norm"].batches = [norm]
        row = model.gate.weight.detach().clone()
        shoal.Checkpointer(strategy, tmp_path / "own", row=row, **saved).save(1)
        other = strategy.prepare(build(1), shard=True)
        loaded = {"average": Average(other), "lazy": Log(), "norm": Log()}
        shoal.Checkpointer(strategy, tmp_path / "own", row=row.zero_(), **loaded).restore()
        assert_same(row.to_local(), model.gate.weight.to_local())
        assert_same(loaded["norm"].batches, [norm])
        for name in ("average", "lazy"):
            assert_same(*([t.to_local() for t in each[name].batches] for each in (saved, loaded)))

        drifted = build(strategy.replica_id)
        shoal.Checkpointer(strategy, tmp_path / "drifted", model=drifted).save(1)
        shoal.Checkpointer(strategy, tmp_path / "drifted", model=model).restore()
        return strategy.full_state_dict(model)

    mean = (build(0).head.weight + build(1).head.weight) / 2
    assert_near(run(2, job)[0]["head.weight"], mean)


@pytest.mark.slow
def test_damage_misfits_and_a_full_disk_are_told_on_every_replica(tmp_path):
    def damage(strategy):
        saved = Run(strategy, folder := tmp_path / "damage").train(2)
        for path in sorted((folder / "step-000000002").iterdir()):
            with case(path.name):
                data = path.read_bytes()
                strategy.barrier()
                if strategy.is_chief:
                    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
                strategy.barrier()
                assert saved.restore().step == 1
                if strategy.is_chief:
                    path.write_bytes(data)
        assert saved.train(2).restore().step == 2
        assert contents(folder)[0].startswith("damaged-step-000000002")

    def misfit(strategy):
        model = strategy.prepare(build(width=4), shard=True)
        before = strategy.full_state_dict(model)
        with pytest.raises(shoal.CheckpointError, match=r"\(7, 5\) in the checkpoint.*\(7, 4\)"):
            shoal.Checkpointer(strategy, tmp_path / "damage", model=model).restore()
        assert_same(strategy.full_state_dict(model), before)

    def full_disk(strategy, background):
        saved = Run(strategy, folder := tmp_path / str(background), background=background).train(1)
        saved.checkpointer.wait()
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        if not strategy.is_chief:
            resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]))
        with pytest.raises(shoal.CheckpointError, match=r"Step 2 could not.*replica 1.*too large"):
            saved.train(2).checkpointer.wait()
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert steps_in(folder) == [1]
        assert saved.train(3).restore().step == 3

    def job(strategy):
        damage(strategy)
        misfit(strategy)
        full_disk(strategy, background=False)
        full_disk(strategy, background=True)

    run(2, job)


@pytest.mark.slow
def test_a_replica_that_is_killed_while_it_writes_loses_no_checkpoint(tmp_path):
    def job(strategy):
        saved = Run(strategy, tmp_path, background=True, keep=1).train(1)
        saved.checkpointer.wait()
        go = threading.Event()
        if not strategy.is_chief:
            sharded_save.Part._sign = lambda *_: (
                go.wait(30) and os.kill(os.getpid(), signal.SIGKILL)
            )
        saved.train(2)
        go.set()
        saved.checkpointer.wait()

    survivor, killed = attempt(2, job)
    assert isinstance(killed, Died)
    assert isinstance(survivor, shoal.ReplicaLostError)
    assert_near(alone(tmp_path, keep=1).restore().train(2).weights(), one_process(2))
    assert steps_in(tmp_path) == [2]


@pytest.mark.slow
def test_sigterm_to_one_replica_saves_every_shard(tmp_path):
    def job(strategy):
        saved = Run(strategy, tmp_path, every=100, background=True).train(1)
        if not strategy.is_chief:
            signal.raise_signal(signal.SIGTERM)
        with pytest.raises(SystemExit, match="143"):
            saved.train(5)

    run(2, job)
    assert_near(weights_in(tmp_path / "step-000000002"), one_process(2))
