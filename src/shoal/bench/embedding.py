"""What each worker runs for `shoal bench embedding`."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import cycle

import torch
from torch import Tensor, nn

from shoal import ParameterServerStrategy, Strategy
from shoal.bench.timing import Comparison, compare

WIDTH = 32


def measure(
    sizes: Sequence[int], touched: Sequence[int], rounds: int, seconds: float
) -> dict[int, Comparison]:
    """For each number of rows touched, the tables in turns. Each is named by its size."""
    strategy = ParameterServerStrategy(["cpu"])
    torch.manual_seed(strategy.replica_id)
    steps = {rows: _step(strategy, rows) for rows in sizes}
    results = {}
    for count in touched:
        tables = {str(rows): partial(step, _batches(rows, count)) for rows, step in steps.items()}
        results[count] = compare(strategy, tables, rounds, seconds)
    return results


def _batches(rows: int, count: int) -> Iterator[Tensor]:
    """Distinct rows from all over the table, so that a big one cannot stay in the cache."""
    return cycle(torch.randperm(rows)[: rows - rows % count].split(count))


def _step(strategy: Strategy, rows: int) -> Callable[[Iterator[Tensor]], None]:
    table = nn.Embedding(rows, WIDTH, sparse=True)
    table, optimizer = strategy.prepare(table, torch.optim.SGD(table.parameters(), lr=0.01))

    def step(batches: Iterator[Tensor]) -> None:
        optimizer.zero_grad()
        table(next(batches)).square().mean().backward()
        optimizer.step()

    return step
