"""Every pass has a new order, and a restored position gives the unbroken run's rows or an error."""

import itertools
import random

import numpy as np
import pytest
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

import shoal
from shoal import CheckpointError
from tests.support.harness import assert_all_raised, attempt, case, run
from tests.support.models import Plain, scalar, step

ROWS = range(12)


class Order(IterableDataset):
    """A sampler or a stream. `draw` is given the object, for it to keep things in."""

    passes = 0

    def __init__(self, draw):
        self.draw, self.rows, self.generator = draw, list(ROWS), np.random.default_rng(0)

    def __iter__(self):
        return iter(self.draw(self))


def counting(order):
    order.passes += 1
    return np.roll(ROWS, order.passes).tolist()


def counting_at_the_end(order):
    yield from np.roll(ROWS, getattr(order, "ended", 0)).tolist()
    order.ended = getattr(order, "ended", 0) + 1


def with_scratch(order):
    order.rows = random.sample(ROWS, len(ROWS))
    return order.rows


def in_place(order):
    random.shuffle(order.rows)
    return order.rows


RESUMABLE = {
    "a counter": counting,
    "a counter at the end": counting_at_the_end,
    "a generator": lambda order: order.generator.permutation(12).tolist(),
    "a generator for each row": lambda order: (int(order.generator.integers(12)) for _ in ROWS),
    "a list that is made anew": with_scratch,
}
WAYS = {
    "sampler": lambda s, order: s.distribute_dataset(DataLoader(ROWS, 4, sampler=order)),
    "stream": lambda s, order: s.distribute_dataset(DataLoader(order, 4)),
    "own": lambda s, order: s.distribute_datasets_from_function(lambda _: DataLoader(order, 4)),
}


@pytest.fixture
def strategy():
    return shoal.OneDeviceStrategy("cpu")


def rest(batches, states=None):
    """The batches up to the end of epoch 2. `states` gets each with the number of those before."""
    found, states = [], [] if states is None else states
    for _ in range(batches.epoch, 3):
        for x in batches:
            found.append(x.tolist())
            states.append((len(found), batches.state_dict()))
        states.append((len(found), batches.state_dict()))
    return found


def refusals(make):
    """Resume at every place, and count the errors. Without one, the rows must be right."""
    unbroken, errors = rest(make(), states := []), 0
    for done, state in states:
        (batches := make()).load_state_dict(state)
        try:
            assert rest(batches, taken := []) == unbroken[done:]
        except CheckpointError:
            assert [batch for batch, _ in taken if batch] == [] or state["epoch"] == 0
            errors += 1
    return errors


@pytest.mark.parametrize("way", WAYS)
def test_what_is_carried_between_passes_resumes(strategy, way):
    for name, draw in RESUMABLE.items():
        with case(name):
            assert refusals(lambda draw=draw: WAYS[way](strategy, Order(draw))) == 0


@pytest.mark.parametrize("way", WAYS)
def test_a_list_that_is_shuffled_in_place_is_refused(strategy, way):
    assert refusals(lambda: WAYS[way](strategy, Order(in_place)))


def test_a_samplers_state_that_no_attribute_shows_is_refused(strategy):
    def make():
        passes = itertools.count()
        return WAYS["sampler"](strategy, Order(lambda _: np.roll(ROWS, next(passes)).tolist()))

    assert refusals(make)


class Items(Dataset):
    def __init__(self, load):
        self.load, self.reads, self.cache, self.generator = load, 0, {}, random.Random(0)

    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        self.reads += 1
        return self.load(self, index)


class Restorable(Items):
    def state_dict(self):
        return {"reads": self.reads}


def test_a_datasets_state_resumes_or_is_refused(strategy):
    def errors(load):
        return refusals(lambda: strategy.distribute_dataset(DataLoader(Items(load), 4)))

    assert errors(lambda items, _: items.generator.random()) == 0
    assert errors(lambda items, index: items.cache.setdefault(index, index)) == 0
    assert errors(lambda items, _: items.reads)

    batches = strategy.distribute_dataset(DataLoader(items := Restorable(lambda d, _: d.reads), 4))
    batches.load_state_dict(batches.state_dict() | {"epoch": 1})
    items.reads = 12
    assert next(iter(batches)).tolist() == [13, 14, 15, 16]


@pytest.mark.parametrize("way", ["sampler", "own"])
def test_a_checkpoint_holds_what_is_carried(way, tmp_path):
    def job(strategy, folder, last):
        order = Order(RESUMABLE["a generator"])
        order.generator = np.random.default_rng(strategy.replica_id * (way == "own"))
        batches, found = WAYS[way](strategy, order), []
        checkpointer = shoal.Checkpointer(strategy, tmp_path / folder, batches=batches)
        endless = (x for _ in itertools.count() for x in batches)
        for done, x in zip(range(checkpointer.restore() + 1, last + 1), endless, strict=False):
            found.append(x.tolist())
            checkpointer.save(done)
        return found

    run(2, job, "broken", 4)
    assert run(2, job, "broken", 8) == [each[4:] for each in run(2, job, "unbroken", 8)]


def test_own_data_does_not_resume_in_mid_epoch_at_another_size(tmp_path):
    def job(strategy):
        def build(context):
            return DataLoader(ROWS[context.input_pipeline_id :: context.num_input_pipelines], 2)

        batches = strategy.distribute_datasets_from_function(build)
        checkpointer = shoal.Checkpointer(strategy, tmp_path, batches=batches)
        done = checkpointer.restore()
        for x in batches:
            checkpointer.save(done + 1)
            return x.tolist()

    run(2, job)
    assert_all_raised(attempt(3, job), CheckpointError, "replicas was 2 and not 3")
    assert run(2, job) == [[4, 6], [5, 7]]


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(range(1000), 4, shuffle=True),
        lambda: DataLoader(range(1000), 4, sampler=DistributedSampler(range(1000), 1, 0)),
        lambda: DataLoader(Order(lambda _: random.sample(range(1000), 99)), 4),
    ],
)
def test_a_pass_after_a_break_has_a_new_order_and_resumes(strategy, make):
    def begin(batches, count):
        return [tuple(x.tolist()) for x in itertools.islice(batches, count)]

    batches, resumed = (strategy.distribute_dataset(make()) for _ in range(2))
    assert len({begin(batches, 2)[0] for _ in range(4)}) == 4
    assert batches.epoch == 0
    iterator = iter(batches)
    begin(iterator, 2)
    resumed.load_state_dict(batches.state_dict())
    assert begin(resumed, 2) == begin(iterator, 2)
    assert begin(resumed, 2) == begin(batches, 2)


def test_one_replica_may_peek_by_itself_but_not_move_the_order_on():
    def job(strategy, peeks):
        batches = strategy.distribute_dataset(DataLoader(ROWS, 4, shuffle=True))
        for _ in range(peeks * strategy.is_chief):
            next(iter(batches))
        return [x.tolist() for x in batches]

    assert sorted(np.ravel(run(2, job, 1))) == list(ROWS)
    assert_all_raised(attempt(2, job, 2), shoal.MismatchError, "begin each pass on all")


def test_a_position_of_an_earlier_release_keeps_its_rows(strategy):
    """There, a pass after a `break` had the order of the one before."""

    def rows(attempt):
        batches = strategy.distribute_dataset(DataLoader(ROWS, 4, shuffle=True))
        state = {"seed": 5, "epoch": 2, "attempt": attempt, "batches": 1, "samples": 4}
        batches.load_state_dict(state)
        return rest(batches)

    assert rows(3) == rows(0)


LOOKS = {
    "one batch": lambda batches: next(iter(batches)),
    "a held iterator": lambda batches: (held := iter(batches), next(held)),
    "two batches": lambda batches: list(itertools.islice(batches, 2)),
}


@pytest.mark.parametrize("look", LOOKS)
@pytest.mark.parametrize("place", [0, 1, 3])
def test_a_look_at_the_batches_keeps_a_restored_position(strategy, look, place):
    def make():
        return WAYS["sampler"](strategy, Order(counting))

    _model = scalar(strategy)
    unbroken = rest(make(), states := [])
    done, state = states[place]
    (batches := make()).load_state_dict(state)
    _seen = LOOKS[look](batches) if (look, place) != ("two batches", 1) else None
    assert rest(batches) == unbroken[done:]


def test_a_second_look_is_refused(strategy):
    batches = strategy.distribute_dataset(DataLoader(ROWS, 4))
    batches.load_state_dict(state := batches.state_dict() | {"batches": 1, "samples": 4})
    assert [next(iter(batches))[0] for _ in range(2)] == [4, 4]
    assert batches.state_dict() == state
    with pytest.raises(CheckpointError, match="before `restore"):
        iter(batches)


def test_a_loop_that_begins_a_pass_for_each_step_resumes(strategy):
    model, optimizer = scalar(strategy)

    def train(batches, steps):
        for _ in range(steps):
            step(optimizer, model(x := next(iter(batches))).sum())
            yield tuple(x.tolist()), batches.state_dict()

    loader = DataLoader(range(1000), 4, shuffle=True)
    unbroken = list(train(strategy.distribute_dataset(loader), 5))
    assert len({rows for rows, _ in unbroken}) == 5
    (batches := strategy.distribute_dataset(loader)).load_state_dict(unbroken[1][1])
    assert list(train(batches, 3)) == unbroken[2:]


@pytest.mark.parametrize("is_trained_on", [False, True])
def test_a_whole_batch_that_is_looked_at_comes_again_unless_it_is_trained_on(
    strategy, is_trained_on
):
    model, optimizer = scalar(Plain())
    batches = iter(loader := strategy.distribute(DataLoader(ROWS, 4)))
    next(batches)
    (resumed := strategy.distribute(DataLoader(ROWS, 4))).load_state_dict(loader.state_dict())
    x = next(iter(resumed))
    assert x[0] == 4
    if is_trained_on:
        step(optimizer, model(x).sum())
    assert [x[0] for x in resumed] == [0, 4, 8][not is_trained_on :]


@pytest.mark.parametrize("method", ["distribute", "distribute_dataset"])
def test_a_state_that_is_loaded_in_a_pass_takes_over_and_closing_ends_only_shares(strategy, method):
    loader = getattr(strategy, method)(DataLoader(ROWS, 4))
    next(batches := iter(loader))
    state = loader.state_dict()
    assert next(batches)[0] == 4
    loader.load_state_dict(state)
    assert next(batches)[0] == 4
    batches.close()  # As `yield from` does, and a plain loader's iterator goes on after that.
    assert bool(list(batches)) == (method == "distribute")


def test_a_pass_that_is_left_while_workers_persist_saves_what_its_sampler_drew(strategy):
    def make():
        order = Order(RESUMABLE["a generator for each row"])
        loader = DataLoader(ROWS, 2, sampler=order, num_workers=1, persistent_workers=True)
        return strategy.distribute(loader)

    loader, resumed = make(), make()
    for _ in loader.epochs(1):
        next(iter(loader))
        resumed.load_state_dict(loader.state_dict())
    assert [x.tolist() for x in resumed] == [x.tolist() for x in loader]
