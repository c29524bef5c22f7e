"""Works that C++ holds for longer than Python does."""

import gc
import time
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from tests.support.backend import LATE, assert_as_on_gloo, run


@pytest.mark.parametrize("variant", ["plain", "unused", "zero", "fp16 hook", "PowerSGD hook"])
def test_uneven_inputs_give_the_same_weights_as_on_gloo(variant):
    def train(group):
        rank = group.rank()
        torch.manual_seed(rank)
        model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
        ddp = DistributedDataParallel(
            model, process_group=group, find_unused_parameters=variant == "unused"
        )
        start, optimizer = model[0].weight.clone(), torch.optim.SGD(ddp.parameters(), lr=0.1)
        joinables = [ddp]
        if variant == "zero":
            optimizer = ZeroRedundancyOptimizer(ddp.parameters(), torch.optim.SGD, group, lr=0.1)
            joinables.append(optimizer)
        elif variant == "fp16 hook":
            ddp.register_comm_hook(group, default_hooks.fp16_compress_hook)
        elif variant == "PowerSGD hook":
            state = powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2)
            ddp.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        with Join(joinables, divide_by_initial_world_size=False):
            for step in range(2 + 2 * rank):
                time.sleep(LATE / 2 * (step == 1 and rank == 1))
                optimizer.zero_grad()
                ddp(torch.randn(4, 8)).exp().mean().backward()
                optimizer.step()
        assert not torch.equal(start, model[0].weight)
        return model.state_dict()

    assert_as_on_gloo(train, timeout=10)


def test_a_boxed_work_lives_as_long_as_its_box():
    def check(rank):
        time.sleep(LATE * rank)
        work = dist.all_reduce(value := torch.ones(1), async_op=True)
        box, python_half = work.boxed(), weakref.ref(work)
        del work
        dist.barrier()
        gc.collect(0)
        assert python_half() is not None
        dist.Work.unbox(box).wait()
        del box
        return value.item(), python_half()

    assert run(2, check) == [(2, None)] * 2


def test_wait_tensor_waits_for_a_call_that_is_in_flight():
    def check(rank):
        with functional.allow_inflight_collective_as_graph_input_ctx():
            time.sleep(LATE * rank)
            dist.all_reduce(value := torch.ones(1), async_op=True)
            total = functional.wait_tensor(value).item()
            time.sleep(LATE * rank)
            dist.all_reduce(value, async_op=True).wait()
        return total, value.item(), torch._C._distributed_c10d._get_work_registry_size()

    assert run(2, check) == [(2, 4, 0)] * 2
