"""A model that the user has sharded, by FSDP or `DTensor`, is refused in words, at any time."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim

import shoal
from tests.support.harness import run
from tests.support.resumable import Log


def shard(how, model, mesh):
    """Returns what the user would then call."""
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
    from torch.distributed.tensor import Shard, distribute_tensor

    if how == "FSDP1":
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"))
    if how == "DTensor":
        model[1].weight = nn.Parameter(distribute_tensor(model[1].weight.data, mesh, [Shard(0)]))
    else:
        fully_shard(model if how == "the root" else model[1], mesh=mesh)
    return model


@pytest.mark.slow
def test_a_sharded_model_is_refused_everywhere(tmp_path):
    def job(strategy):
        dist.init_process_group("gloo")
        mesh, missed = dist.device_mesh.init_device_mesh("cpu", (2,)), []
        new = lambda: nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))  # noqa: E731
        saver = lambda **objects: shoal.Checkpointer(strategy, tmp_path, every=9, **objects)  # noqa: E731

        def later(how, first, then):
            made = first(model := new())
            return then(shard(how, model, mesh), made)

        def in_own_object(model):
            (log := Log()).batches = [model.state_dict()]
            saver(log=log)

        nothing, forward = lambda model: None, lambda model, _: model(torch.ones(4, 2))
        uses = {
            "prepare": (nothing, lambda model, _: strategy.prepare(model)),
            "distribute": (nothing, lambda model, _: strategy.distribute(model)),
            "model": (nothing, lambda model, _: saver(model=model)),
            "optimizer": (nothing, lambda model, _: saver(sgd=optim.SGD(model.parameters()))),
            "object": (nothing, lambda model, _: in_own_object(model)),
            "after prepare": (strategy.prepare, forward),
            "after distribute": (strategy.distribute, forward),
            "save": (lambda model: saver(model=model), lambda _, made: made.save(1)),
            "restore": (lambda model: saver(model=model), lambda _, made: made.restore()),
        }
        for how in ("the root", "a layer", "DTensor", "FSDP1"):
            for name, use in uses.items():
                if (how, name) == ("FSDP1", "object"):  # Its `state_dict` is whole.
                    continue
                try:
                    outcome = later(how, *use)
                except Exception as error:
                    outcome = error
                if not isinstance(outcome, shoal.ShoalError) or "is sharded" not in str(outcome):
                    missed.append((how, name, repr(outcome)))
        return missed

    for missed in run(2, job):
        assert not missed, "\n".join(map(str, missed))


@pytest.mark.parametrize("is_first", [True, False])
def test_on_one_replica_it_trains_with_one_warning(is_first):
    def job(strategy):
        dist.init_process_group("gloo")
        mesh, model = dist.device_mesh.init_device_mesh("cpu", (1,)), nn.Linear(2, 2)
        calls = [lambda: shard("the root", model, mesh), lambda: strategy.prepare(model)]

        def train():
            for call in calls if is_first else reversed(calls):
                call()
            for _ in range(2):
                model(torch.ones(4, 2)).sum().backward()

        with pytest.warns(shoal.ShoalWarning, match="sharded by `fully_shard`") as heard:
            train()
        return sum(each.category is shoal.ShoalWarning for each in heard)

    assert run(1, job) == [1]


@pytest.mark.slow
def test_looking_for_shards_imports_nothing():
    source = (
        "import sys, shoal, torch; shoal.OneDeviceStrategy('cpu').prepare(torch.nn.Linear(1, 1));"
        "assert not {'torch.distributed.fsdp', 'torch.distributed.tensor'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", source], check=True, timeout=150)
