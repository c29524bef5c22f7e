"""Every op, on every dtype, in every collective that reduces."""

import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp

from tests.support.backend import LATE, assert_as_on_gloo, run

INTEGERS = "int64 int32 int16 int8 uint8 uint16 uint32 bool"


def reduce_in_every_way(term, op, group, async_op=False):
    """The whole result of each collective that reduces, for a `term` with a row for each rank."""
    rank, on = dist.get_rank(), {"op": op, "group": group, "async_op": async_op}
    whole, first, second, rooted = (term.clone() for _ in range(4))
    listed, single = torch.empty_like(term[0]), torch.empty_like(term[0])
    works = [
        dist.all_reduce(whole.T, **on),
        dist.all_reduce_coalesced([first, second[:1]], **on),
        dist.reduce(rooted, 1, **on),
        dist.reduce_scatter(listed, list(term), **on),
        dist.reduce_scatter_tensor(single, term.flatten(), **on),
    ]
    for work in filter(None, works):
        work.wait()
    return [whole, first, second[:1], listed, single, *([rooted] if rank == 1 else [])]


@pytest.mark.parametrize(("n", "transport"), [(2, "shm"), (3, "gloo")])
def test_integers_give_what_gloo_gives_in_int64(n, transport):
    """A mean is a sum that does not overflow, divided towards zero."""

    def check(rank):
        gloo = dist.new_group(backend="gloo")
        torch.manual_seed(rank)
        for dtype in (getattr(torch, name) for name in INTEGERS.split()):
            is_bool = dtype is torch.bool
            term = torch.randint(*((2,) if is_bool else (-120, 120)), (n, 8)).to(dtype)
            for op in ("AVG", "SUM", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"):
                plain = ReduceOp.SUM if op == "AVG" else getattr(ReduceOp, op)
                dist.all_reduce(total := term.long().clone(), plain, gloo)
                total = total.div(n if op == "AVG" else 1, rounding_mode="trunc").to(dtype)
                expected = [total, total, total[:1], total[rank], total[rank], total]
                for async_op in (False, True) if op == "AVG" else (False,):
                    found = reduce_in_every_way(term, getattr(ReduceOp, op), None, async_op)
                    for ours, right in zip(found, expected, strict=False):
                        assert (ours.dtype, ours.tolist()) == (dtype, right.tolist()), (op, dtype)

    run(n, check, transport=transport)


@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_a_mean_of_floats_is_not_truncated(transport):
    def check(rank):
        term = torch.full((2, 3), float(rank))
        return torch.cat([*map(torch.flatten, reduce_in_every_way(term, ReduceOp.AVG, None))])

    assert torch.cat(run(2, check, transport=transport)).unique().tolist() == [0.5]


@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_a_late_mean_of_integers_reaches_futures_and_functional_collectives(transport):
    def check(rank):
        time.sleep(LATE * rank)
        with torch.inference_mode():
            count = torch.tensor(3 + 4 * rank)
        future = dist.all_reduce(count, ReduceOp.AVG, async_op=True).get_future()
        mean = functional.all_reduce(torch.tensor([-3 * rank]), "avg", dist.group.WORLD)
        return future.wait()[0].item(), mean.item()

    assert run(2, check, transport=transport) == [(5, -1)] * 2


def test_a_list_may_be_reused_while_its_call_waits_to_run():
    def check(rank):
        time.sleep(LATE * rank)
        work = dist.reduce_scatter(
            part := torch.zeros(1), terms := [*torch.ones(2, 1)], async_op=True
        )
        terms[:] = torch.zeros(2, 1)
        work.wait()
        return part.item()

    assert run(2, check) == [2, 2]


def test_shorthand_on_one_rank_meets_the_full_form_on_another():
    def collectives(group):
        rank = group.rank()
        x, y, z, top, part = (torch.full((2,), rank + 1.0) for _ in range(5))
        parts = [torch.zeros(2), torch.zeros(2)]
        calls = [
            (lambda: group.allreduce(x), lambda: dist.all_reduce(x, group=group)),
            (
                lambda: group.allreduce(op=ReduceOp.MAX, tensors=[y]),
                lambda: dist.all_reduce(y, ReduceOp.MAX, group),
            ),
            (lambda: group.broadcast(z, 1), lambda: dist.broadcast(z, 1, group)),
            (lambda: group.reduce(top, 0), lambda: dist.reduce(top, 0, group=group)),
            (
                lambda: group.allgather(input_tensor=part, output_tensors=parts),
                lambda: dist.all_gather(parts, part, group),
            ),
            (
                lambda: group.reduce_scatter(part, parts),
                lambda: dist.reduce_scatter(part, parts, group=group),
            ),
        ]
        for forms in calls:
            if work := forms[rank]():
                work.wait()
        return x, y, z, top * (rank == 0), part, parts

    assert_as_on_gloo(collectives, timeout=10)
