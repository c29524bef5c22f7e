"""Batches whose rows have unlike sizes, and a comparison with one process on those."""

import random
import traceback
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch

from shoal.base.nests import tensors_in
from tests.support.harness import run
from tests.support.whole import Multiplications, seed

_rows = 16


class Ragged(NamedTuple):
    """`call(model, step)` returns results, and inputs whose gradients are to be compared.

    With `between`, `explain` must say so, and each replica must do about its share of the work.
    """

    build: Callable
    call: Callable
    between: str | None = None
    tolerance: float = 1e-9


def lengths(rows=None):
    return [random.randint(2, 8) for _ in range(rows or _rows)]


def documents(sizes):
    """Tokens and their positions, in one row."""
    positions = torch.cat([*map(torch.arange, sizes)])[None]
    return torch.randint(20, positions.shape), positions


def graphs(sizes, edges_a_node=2):
    """Nodes, edges in no order, and each node's graph."""
    sizes = torch.tensor(sizes)
    graph = torch.arange(len(sizes)).repeat_interleave(sizes)
    owners = graph.repeat(edges_a_node)[torch.randperm(len(graph) * edges_a_node)]
    places = torch.randint(1000, (2, len(owners))) % sizes[owners]
    x = torch.randn(len(graph), 6, requires_grad=True)
    return x, places + (sizes.cumsum(0) - sizes)[owners], graph


def _train(model, case):
    seed(1)
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.05), []
    with Multiplications() as work:
        for step in range(4):
            optimizer.zero_grad()
            tensors = tensors_in(case.call(model, step))
            results = [each for each in tensors if not each.is_leaf]
            sum((each * torch.randn(each.shape)).mean() for each in results).backward()
            optimizer.step()
            seen.append([torch.tensor(each.tolist()) for each in results])
            seen.append([each.grad for each in tensors if each.is_leaf])
    with torch.inference_mode():
        seen.append([torch.tensor(each.tolist()) for each in tensors_in(case.call(model, 0))])
    return [seen, model.state_dict(), torch.rand(())], work.count


def check(strategy, case, **options):
    seed(0)
    plain = case.build()
    seed(0)
    model = case.build()
    expected, all_work = _train(plain, case)
    assert any(not torch.equal(v, expected[1][k]) for k, v in model.state_dict().items())
    result, own_work = _train(strategy.distribute(model, **options), case)
    report = strategy.explain(model)
    torch.testing.assert_close(result, expected, rtol=case.tolerance, atol=case.tolerance)
    if case.between:
        assert f"divided between {case.between}" in report, report
        assert own_work <= (1 / strategy.num_replicas + 0.1) * all_work, report


def check_all(replicas, cases, rows=_rows, **options):
    """One job runs all of `cases`, on batches of so many rows."""

    def job(strategy):
        global _rows
        _rows, failures = rows, []
        torch.set_default_dtype(torch.float64)
        for name, case in cases.items():
            with warnings.catch_warnings(action="ignore"):
                try:
                    check(strategy, case, **options)
                except Exception:
                    failures.append(f"{name}: {traceback.format_exc(-4)}")
        return failures

    failures = max(run(replicas, job), key=len)
    assert not failures, "\n".join(failures)
