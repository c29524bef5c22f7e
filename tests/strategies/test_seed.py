"""A job that is started again draws what it drew before, or is told how to."""

import os
import random
import re

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import shoal
from shoal.strategies import seed
from tests.support.harness import assert_all_raised, outcomes, unless_failed

DRAWS = ["torch", "numpy", "python"]


def draw(name):
    sources = {"torch": lambda: torch.rand(()), "numpy": np.random.rand, "python": random.random}
    return float(sources[name]())


def seed_all(number):
    torch.manual_seed(number), np.random.seed(number % 2**32), random.seed(number)


def start(folder, draws=(), before=None, after=None, given=None, replicas=1, has_model=False):
    """What each replica drew as it set up, and the step that it resumed from."""

    def job():
        torch.default_generator.seed(), np.random.seed(), random.seed()  # As in a new process.
        os.environ["SHOAL_SEED"] = given or ""
        before is None or seed_all(before)
        strategy = shoal.get_strategy()
        after is None or seed_all(after)
        drawn = [draw(name) for name in draws]
        model = torch.nn.Linear(2, 2) if has_model else torch.nn.Identity()
        batches = strategy.distribute_dataset(DataLoader(range(8), 2, shuffle=True))
        saver = shoal.Checkpointer(strategy, folder, batches=batches, model=model)
        saver.save((step := saver.restore()) + 1)
        return drawn, step

    return outcomes(replicas, job)


@pytest.mark.parametrize("name", DRAWS)
def test_other_draws_are_refused_until_the_seed_is_given(tmp_path, name):
    (drawn, _), _ = unless_failed(start(tmp_path, [name], replicas=2))
    refusals = start(tmp_path, [name], replicas=2)
    assert_all_raised(refusals, shoal.CheckpointError, "no seed of its own")
    given = re.search(r"SHOAL_SEED=(\d+)", str(refusals[0]))[1]
    assert start(tmp_path, [name], given=given) == [(drawn, 1)]


@pytest.mark.parametrize("has_model", [False, True])
def test_a_script_that_drew_nothing_or_only_weights_resumes(has_model, tmp_path):
    assert [start(tmp_path, has_model=has_model) for _ in range(2)] == [[([], 0)], [([], 1)]]


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_script_that_seeds_itself_keeps_its_seed_and_resumes(tmp_path, when):
    seed_all(2**60)
    expected = [draw(name) for name in DRAWS]
    for step in range(2):
        assert start(tmp_path, DRAWS, **{when: 2**60}) == [(expected, step)]
    assert start(tmp_path, ["torch"], **{when: 1})[0][1] == 2


@pytest.mark.parametrize("given", [None, 0, 2**200, "a name", 1.5])
def test_any_seed_of_the_scripts_is_told_from_the_systems(given):
    assert seed._is_from_the_system(random.Random(given).getstate()[1]) == (given is None)
