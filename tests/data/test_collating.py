"""Shares count what `collate_fn` delivers. The oracle is the plain loader's whole batch."""

import itertools
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import DataLoader, IterableDataset, default_collate

import shoal
from shoal.data.collating import Collator
from tests.support.harness import assert_all_raised, attempt, run
from tests.support.models import Plain, scalar, step

# On three replicas a batch of 9 loses part of a share, then a whole one. The last has two rows,
# of which the first is bad. Lengths and widths equal the shares' sizes, to mislead.
BAD = {1, 12, 13, 14, 16, 18}
ROWS = [torch.full((1 + i * i % 5,), i + 1.0, dtype=torch.float64) for i in range(20)]


def good(rows):
    return [row for row in rows if row is not None and int(row[0]) - 1 not in BAD]


def heads(rows):
    return torch.stack([row[0] for row in rows])


def offsets(rows):
    return torch.tensor([0, *itertools.accumulate(map(len, rows))])


def wide(rows):
    return heads(rows)[:, None].repeat(1, 3)


class Case(NamedTuple):
    collate: Callable
    values: Callable = lambda batch: batch  # What the loss is a mean over.


CASES = {
    "raising on nothing": Case(lambda r: heads(good(r))),
    "None for nothing": Case(lambda r: heads(good(r)) if good(r) else None),
    "a list for nothing": Case(lambda r: [heads(good(r))] if good(r) else [], lambda b: b[0]),
    "masking": Case(lambda r: heads(r)[heads(r) % 5 < 2]),
    "as wide as a share": Case(lambda r: wide(good(r))),
    "a list of samples": Case(
        lambda r: [row[0].repeat(3) for row in good(r)],
        lambda b: torch.cat([torch.empty(0), *b]),
    ),
    "views": Case(lambda r: heads(good(r)).repeat(2)),
    "views and labels": Case(lambda r: (heads(good(r) * 2), heads(good(r))), lambda b: b[0]),
    "expanding": Case(lambda r: (torch.cat(r), torch.cat(r)), lambda b: b[0]),
    "time first": Case(pad_sequence, lambda b: b[0]),
    "time first, filtered": Case(lambda r: wide(good(r)).T, lambda b: b[0]),
    "packed": Case(lambda r: (torch.cat(r), heads(r)), lambda b: b[1]),
    "offsets": Case(lambda r: (torch.cat(good(r)), offsets(good(r))), lambda b: b[0][b[1][:-1]]),
    "a packed sequence": Case(
        lambda r: pack_sequence(good(r), enforce_sorted=False),
        lambda b: pad_packed_sequence(b)[0][0] if len(b.data) else b.data,
    ),
    "an object": Case(lambda r: SimpleNamespace(x=heads(good(r))), lambda b: b.x),
    "texts with no labels": Case(
        lambda r: ([str(row[0].item()) for row in r], torch.empty(0, 4)),
        lambda b: torch.tensor([*map(float, b[0])], dtype=torch.float64),
    ),
}


class Stream(IterableDataset):
    def __iter__(self):
        return iter(ROWS)


def gradients(strategy, case, dataset=ROWS, **options):
    model, optimizer = scalar(strategy)

    def train(batch):
        step(optimizer, model(case.values(batch)).mean())

    found = []
    for batch in strategy.distribute_dataset(
        DataLoader(dataset, 9, collate_fn=case.collate, **options)
    ):
        if batch is not None:
            strategy.run(train, args=(batch,))
            found.append(strategy.local_results(strategy.run(lambda: model.w.grad.item()))[0])
    return found


def every_case(strategy, dataset, cases=CASES):
    return {name: gradients(strategy, case, dataset) for name, case in cases.items()}


def expected(*args):
    return {name: pytest.approx(each) for name, each in every_case(Plain(), *args).items()}


@pytest.mark.parametrize("dataset", [ROWS, Stream()])
def test_the_gradient_is_the_whole_batchs(dataset):
    assert run(3, every_case, dataset) == [expected(dataset)] * 3


def test_with_several_replicas_in_a_process():
    with shoal.MirroredStrategy(["cpu:0", "cpu:1", "cpu:2"]) as strategy:
        assert every_case(strategy, ROWS, CASES) == expected(ROWS, CASES)


def test_with_workers_and_samples_that_are_none():
    case, rows = CASES["raising on nothing"], [None if i in BAD else r for i, r in enumerate(ROWS)]
    found = run(3, lambda strategy: gradients(strategy, case, rows, num_workers=1))
    assert found == [pytest.approx(gradients(Plain(), case, rows))] * 3


def test_a_batch_that_is_dropped_whole_is_skipped_by_all():
    rows = [*ROWS[:9], *[None] * 9, *ROWS[2:9]]
    case = CASES["None for nothing"]._replace(values=torch.clone)
    assert run(2, gradients, case, rows) == [pytest.approx(gradients(Plain(), case, rows))] * 2


def test_a_real_error_is_not_taken_for_an_empty_share():
    def job(strategy):
        rows = [torch.ones(2), torch.ones(3)] * 2
        list(strategy.distribute_dataset(DataLoader(rows, 4, collate_fn=torch.stack)))

    assert_all_raised(attempt(2, job), RuntimeError, "equal size")


def test_trying_the_function_leaves_no_trace():
    class Scaling:
        calls = 0

        def __call__(self, rows):
            self.calls += 1
            return pad_sequence([row.pop("x").mul_(2) for row in rows]), self.calls

    def job(strategy):
        rows = [{"x": row.clone()} for row in ROWS[:8]]
        batches = strategy.distribute_dataset(DataLoader(rows, 4, collate_fn=Scaling()))
        return [(x[0].tolist(), calls) for x, calls in batches]

    assert run(2, job) == [[([2, 4], 1), ([10, 12], 2)], [([6, 8], 1), ([14, 16], 2)]]


def test_a_dataset_that_drops_rows_behind_the_default_function_is_refused():
    class Dropping(list):
        def __getitems__(self, indices):
            return [index for index in indices if index % 3]

    def job(strategy):
        loader = DataLoader(Dropping(range(6)), 6, collate_fn=default_collate)
        with pytest.raises(shoal.ShoalError, match="gave 2 samples for 3 indices"):
            list(strategy.distribute_dataset(loader))

    run(2, job)


def test_rows_that_a_dataset_drops_behind_another_function_are_counted():
    collator = Collator(torch.stack, replicas=2)
    assert collator.collate_share(lambda _: [torch.ones(5)] * 2, 0, 6)[1].samples == 2
    fields = [torch.ones(3, 5)] * 2
    assert Collator(list, 2).collate_share(lambda _: fields, 0, 6)[1].samples == 3
