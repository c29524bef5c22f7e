"""Models composed at random from `tests/support/parts.py` train as they do in one process.

By default a few seeds run, which between them use every behaviour and place.
`COMPOSED_CASES=1500` runs the first 1,500 seeds, and `COMPOSED_CASES=72:73` only seed 72.
"""

import io
import itertools
import os
import random
import traceback
import warnings
from contextlib import redirect_stdout
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn

import shoal
from tests.support.harness import run
from tests.support.parts import BEHAVIOURS, FOR_ANYTHING, LENGTHS, PLACES, Part, Recipe
from tests.support.whole import Multiplications, seed

REPLICAS, WIDTH, STEPS = 3, 8, 6
SEEDS_A_JOB = 50  # Well within the harness's deadline.
LARGE = (384,)  # With this axis, activations stay split from 11 rows on: over 32,768 elements.


class Design(NamedTuple):
    seed: int
    recipes: list[Recipe]
    rows: list[int]  # At each step.
    positions: tuple[int, ...]  # The axes between rows and features.
    flips: list[int]  # The steps before which the loop flips all switches.


def design_of(number):
    rng, free, recipes = random.Random(number), [*PLACES], []

    def take(allowed):  # No two parts of a model share a place, as there is only one global.
        free.remove(place := rng.choice([each for each in free if each in allowed]))
        return place

    for behaviour in rng.choices([*BEHAVIOURS], k=rng.randint(1, 4)):
        place = take(FOR_ANYTHING if BEHAVIOURS[behaviour].start else PLACES)
        switch = take(PLACES) if rng.random() < 0.35 else None
        recipes.append(Recipe(behaviour, place, rng.randint(2, 15), rng.choice([*LENGTHS]), switch))
    rows = rng.choices([2, 3, 4, 6, 7, 9, 11, 11, 12, 12, 13, 14], k=3)
    positions = rng.choice([(), (), (3,), LARGE])
    flips = sorted(rng.sample(range(1, STEPS), rng.randint(1, 2)))
    return Design(number, recipes, rng.choices(rows, k=STEPS), positions, flips)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def build(design):
    """The model and its parts. Each part wraps nothing, a layer, or all that was built before."""
    rng, parts = random.Random(design.seed), []

    def layer():
        after = rng.choice([nn.Tanh(), nn.LayerNorm(WIDTH), nn.Dropout(0.2)])
        return nn.Sequential(nn.Linear(WIDTH, WIDTH), after)

    model = layer()
    for recipe in design.recipes:
        parts.append(part := Part(recipe, rng.choice([nn.Identity(), layer(), model])))
        model = part if part.inner is model else nn.Sequential(model, part)
        for _ in range(rng.randint(0, 2)):
            model = rng.choice([nn.Sequential, Residual])(*rng.sample([model, layer()], 2))
    return model, parts


def comparable(value):
    if isinstance(value, torch.Generator):
        return value.get_state()
    if isinstance(value, (random.Random, np.random.Generator)):
        return value.random()
    return torch.tensor(value.detach().numpy()) if torch.is_tensor(value) else value


def train(design, distribute):
    """All that the training leaves behind, what it printed, and its work at each step."""
    seed(design.seed)
    model, parts = build(design)
    start = [each.detach().clone() for each in model.parameters()]
    model = distribute(model)
    optimizer, losses, work = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9), [], []
    with redirect_stdout(io.StringIO()) as printed:
        for step, rows in enumerate(design.rows):
            for part in parts if step in design.flips else ():
                part.flip()
            x = torch.randn(rows, *design.positions, WIDTH, dtype=torch.float32).double()
            optimizer.zero_grad()
            with Multiplications() as products:
                loss = (model(x) - x.cos()).square().mean()
                for part in parts:
                    if getattr(kept := part.value(), "requires_grad", False):
                        loss = loss + kept.var(0).mean()
                        part.keep(kept.detach())
                loss.backward()
            optimizer.step()
            losses.append(loss.item()), work.append(products.count)
    assert not all(map(torch.equal, start, model.parameters())), "no weight moved"
    left = {
        "losses": losses,
        "weights and buffers": model.state_dict(),
        "kept": [comparable(part.value()) for part in parts],
        "switches": [part.switch and part.switch.get(part) for part in parts],
        "next draws": [torch.rand(()), random.random(), np.random.rand()],
    }
    return left, printed.getvalue(), work


def compare(design, plain, distributed):
    (expected, to_print, all_work), (left, printed, own_work) = plain, distributed
    torch.testing.assert_close(left, expected, rtol=1e-9, atol=1e-9)
    assert printed == to_print, f"printed {printed!r}, and not {to_print!r}"
    for rows, own, whole in zip(design.rows, own_work, all_work, strict=True):
        if rows >= 2 * REPLICAS:  # A module may need two rows on each replica.
            share = -(-rows // REPLICAS) / rows
            assert own <= 1.05 * share * whole, f"did {own / whole:.0%} of the work on {rows} rows"


def job(strategy, seeds):
    """The failures by seed. It ends at the first error, which may leave the replicas apart."""
    torch.set_default_dtype(torch.float64)
    warnings.simplefilter("ignore", shoal.ShoalWarning)  # Of lost speed; the work is counted here.
    failures = {}
    for design in map(design_of, seeds):
        try:
            both = train(design, lambda model: model), train(design, strategy.distribute)
        except Exception:
            return failures | {design.seed: traceback.format_exc(-5)}, design.seed
        try:
            compare(design, *both)
        except AssertionError as error:
            failures[design.seed] = str(error)
    return failures, seeds[-1]


def covering_seeds():
    unused = {*BEHAVIOURS, *PLACES, *LENGTHS}
    for number in itertools.count():
        recipes = design_of(number).recipes
        used = {name for each in recipes for name in (each.behaviour, each.place)}
        used |= {each.length for each in recipes if "length" in each.behaviour}
        if len(used & unused) >= min(2, len(unused)):
            yield number
            if not (unused := unused - used):
                return


def crosses_a_threshold(number):
    """Whether the batch is above one that no share reaches, and nothing else opens the module."""
    _, (part, *others), rows, *_ = design_of(number)
    is_plain = part.place in FOR_ANYTHING and not (others or part.switch)
    return is_plain and part.behaviour == "length above a threshold" and 5 < part.number < max(rows)


def default_seeds():
    return sorted({*covering_seeds(), next(filter(crosses_a_threshold, itertools.count()))})


def jobs():
    asked = os.environ.get("COMPOSED_CASES")
    seeds = [*(range(*map(int, asked.split(":"))) if asked else default_seeds())]
    return [seeds[i : i + SEEDS_A_JOB] for i in range(0, len(seeds), SEEDS_A_JOB)]


@pytest.mark.parametrize("seeds", jobs(), ids=lambda seeds: f"from seed {seeds[0]}")
def test_the_result_is_one_process_s_and_the_layers_are_divided(seeds):
    failures = {}
    while seeds:
        found, reached = zip(*run(REPLICAS, job, seeds, timeout=30), strict=True)
        last = min(reached)
        failures |= {n: why for each in found for n, why in each.items() if n <= last}
        seeds = seeds[seeds.index(last) + 1 :]
    if failures:
        report = (f"{design_of(number)}\n{why}" for number, why in sorted(failures.items()))
        pytest.fail("\n\n".join(report), pytrace=False)
