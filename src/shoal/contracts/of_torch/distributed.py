"""`torch.distributed` and FSDP."""

import os
from datetime import timedelta
from functools import partial
from typing import Any
from unittest import SkipTest, mock

import torch
import torch.distributed as dist
from torch import Tensor, nn

import shoal
from shoal import compat
from shoal.cluster.addresses import LOOPBACK
from shoal.contracts import names
from shoal.contracts.samples import ones
from shoal.strategies.sharded import OLDEST_TORCH


def cpp_can_hold_a_work_of_pythons() -> None:
    wait = mock.Mock(return_value=True)
    kind = type("Work", (dist.Work,), {"wait": wait})
    compat.c10d.keep_alive_in_ddp(kind)
    with compat.c10d.profiler_span("wait", [tensor := ones()]):
        compat.c10d.native_owner(kind()).wait()
    assert not compat.c10d.register_in_flight(kind(), [tensor])
    compat.c10d.wait_tensor(tensor)
    assert wait.call_count == 1


def groups_have_their_private_names() -> None:
    used = names.borrowed_by("compat/c10d.py") | names.borrowed_by("compat/distributed.py")
    gloo: Any = dist.ProcessGroupGloo
    used -= {*dir(gloo), *dir(gloo._Options)}  # The stubs leave some out.
    names.require_in_source(used, "torch/_C/_distributed_c10d.pyi", "torch/distributed/**/*.py")


def flat_collectives_fill_their_first_argument() -> None:
    group, limit = dist.ProcessGroup(store := dist.HashStore(), 0, 1), timedelta(seconds=60)
    compat.distributed.attach_backends([group], store, LOOPBACK, limit, None)
    compat.distributed.all_gather_flat(group, whole := ones(), ones() * 2).wait()
    compat.distributed.reduce_scatter_flat(group, part := ones(), whole, dist.ReduceOp.SUM).wait()
    assert part.tolist() == [2, 2]


def fsdp_trains_as_one_process_does() -> None:
    if torch.__version__ < OLDEST_TORCH or not hasattr(os, "fork"):
        raise SkipTest(f"sharding needs torch {OLDEST_TORCH}, and a system that can start a job")
    used = names.borrowed_by("compat/fsdp.py") | names.borrowed_by("compat/sharding.py")
    elsewhere = "torch/autograd/*.py", "torch/nn/modules/*.py", "torch/_C/*.pyi"
    names.require_in_source(used, "torch/distributed/**/*.py", *elsewhere)
    torch.testing.assert_close(shoal.launch(partial(_trained, True), 2)[0], _trained(False))


class _Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        assert not compat.sharding.is_shard(tensor), "a custom function was given a shard"
        return tensor * 2

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad * 2


def _trained(is_sharded: bool) -> Any:
    torch.manual_seed(0)
    model: nn.Module = nn.Sequential(first := nn.Linear(2, 3), nn.Linear(3, 1))
    if is_sharded:  # Shared memory would do without FSDP's all-gather.
        strategy = shoal.MultiWorkerMirroredStrategy(["cpu"], transport="gloo")
        strategy.distribute(model, shard=nn.Linear)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for rows in torch.randn(2, 4, 2, device="cpu"):
        (model(rows).mean() + _Doubled.apply(first.weight).square().sum()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    return strategy.full_state_dict(model) if is_sharded else model.state_dict()
