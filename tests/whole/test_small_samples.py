"""What the numbers of a trial cannot show, on its few short rows or in 16 bits."""

import random
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from shoal.whole.divisions.guessing import guess_divisions, of_lead
from shoal.whole.padding.batch import PaddedBatch
from shoal.whole.padding.evidence import try_row
from shoal.whole.trial.ragged import RaggedSubject, judge_ragged
from shoal.whole.trial.refusals import NotRowWise
from shoal.whole.trial.runs import Roles
from tests.support.harness import case, run
from tests.support.ragged import Ragged, check_all, documents, lengths
from tests.support.texts import WORDS, compare, padded
from tests.support.whole import seed

ROLES = Roles(False, lambda weight: True, lambda layer: False)
LOW = -1e9

# ---- Packed documents ----


class Attending(nn.Linear):
    """`weigh(scores, same, distance)` gives the weight of each token for each."""

    def __init__(self, weigh):
        super().__init__(6, 6)
        self.weigh = weigh

    def forward(self, x, positions):
        document = (positions == 0).cumsum(0)
        same, distance = document[:, None] == document, positions[:, None] - positions
        return self.weigh(super().forward(x) @ x.T, same, distance) @ x


def seeing(scores, mask, low=LOW):
    return scores.masked_fill(~mask, low).softmax(-1)


def bias(mask):
    return torch.zeros(mask.shape).masked_fill_(~mask, LOW)


def favouring_the_first(scores, same, distance):
    scores[..., :40] *= 2
    return seeing(scores, same)


def by_head(scores, same, distance):
    heads = torch.stack([scores, scores.masked_fill(~same & (distance < 5), LOW)])
    heads[0].masked_fill_(~same, LOW)
    return heads.softmax(-1)[1]


CLOSED = {
    "plain": lambda s, same, d: seeing(s, same),
    "a window": lambda s, same, d: seeing(s, same & (d >= 0) & (d.abs() < 5)),
    "a triangle": lambda s, same, d: seeing(s, same.tril().triu(-5)),
    "hidden": lambda s, same, d: s.masked_fill(~same | (d > 5), LOW).softmax(-1),
    "biases": lambda s, same, d: (s + bias(same) + bias(d < 5) - d.abs() / 4).softmax(-1),
    "arithmetic": lambda s, same, d: ((s + (1 - same.double()) * LOW) / 3).softmax(-1),
    "a constant": lambda s, same, d: torch.where(same, s, torch.tensor(LOW)).softmax(-1),
    "infinitely low": lambda s, same, d: seeing(s, same & ((d == 0) | (s > 0)), -torch.inf),
    "dropout": lambda s, same, d: F.dropout(seeing(s, same), 0.2) * (d < 5),
    "no softmax": lambda s, same, d: s.sigmoid() * same,
}
# On documents of three tokens, each of these is the plain mask.
OPEN = {
    "or": lambda s, same, d: seeing(s, same | (d > 5)),
    "xor": lambda s, same, d: seeing(s, same ^ (d == 6)),
    "where": lambda s, same, d: torch.where(d > 5, s, s + bias(same)).softmax(-1),
    "filled": lambda s, same, d: (s + bias(same)).masked_fill(d > 5, 0).softmax(-1),
    "a bias": lambda s, same, d: (s + bias(same) - LOW * (~same & (d > 5))).softmax(-1),
    "maximum": lambda s, same, d: (s + torch.maximum(bias(same), bias(d > 5))).softmax(-1),
    "a product": lambda s, same, d: (s + bias(same) * (d <= 5)).softmax(-1),
    "a ramp": lambda s, same, d: (s + bias(same) * (6 - d).clamp(0, 1)).softmax(-1),
    "a triangle": lambda s, same, d: seeing(s, same | torch.ones_like(same).tril(-12)),
    "a cut bias": lambda s, same, d: (s + bias(same).triu(-12)).softmax(-1),
    "nothing to see": lambda s, same, d: seeing(s, same & (s < 99)),
    "weights": lambda s, same, d: seeing(s, same) + (d > 5),
    "the batch's length": lambda s, same, d: seeing(s, same.triu(-len(s) - 1)),
    "the first tokens": favouring_the_first,
    "one head": by_head,
}


def packed(sizes):
    positions = documents(sizes)[1][0]
    return torch.randn(len(positions), 6), positions


def is_divided(module, leaves):
    subject = RaggedSubject(
        module, (leaves, {}), leaves, next(guess_divisions(of_lead, leaves)), 2, ROLES
    )
    try:
        return bool(judge_ragged(subject, 8))
    except NotRowWise:
        return False


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def test_a_mask_must_hide_other_documents_at_any_distance(float64):
    leaves = packed([4, 9, 3])
    assert [name for name, x in CLOSED.items() if not is_divided(Attending(x), leaves)] == []
    assert [name for name, x in OPEN.items() if is_divided(Attending(x), leaves)] == []


def random_mask(choose, depth, same, distance):
    if not depth:
        return choose([same, same, ~same, distance > 5, distance < 7, distance >= 0])
    one, other = (random_mask(choose, depth - 1, same, distance) for _ in range(2))
    return choose([one & other, one & other, one | other, one ^ other, one.where(other, same)])


def test_random_masks_are_divided_only_if_documents_get_their_own_results(float64):
    seed(0)
    sizes, divided = [9, 12, 4, 10], 0
    leaves = packed(sizes)
    for number in range(20):
        choices = iter(random.Random(number).choices(range(30), k=7))
        module = Attending(partial(_randomly, tuple(choices)))
        if is_divided(module, leaves):
            apart = map(module, *(leaf.split(sizes) for leaf in leaves))
            torch.testing.assert_close(torch.cat([*apart]), module(*leaves))
            divided += 1
    assert divided >= 2


def _randomly(choices, scores, same, distance):
    left = [*choices]
    return seeing(scores, random_mask(lambda x: x[left.pop() % len(x)], 2, same, distance))


def of_documents(model, step):
    return model(*packed(lengths()))


def check_documents(replicas, closed, opened):
    cases = {name: Ragged(partial(Attending, OPEN[name]), of_documents) for name in opened}
    divided = {
        name: Ragged(partial(Attending, CLOSED[name]), of_documents, "documents") for name in closed
    }
    check_all(replicas, cases | {f"closed by {name}": each for name, each in divided.items()})


def test_a_mask_that_opens_far_from_a_token_gives_one_processs_result():
    check_documents(2, ["a window"], ["or"])


@pytest.mark.extra
def test_all_masks_give_one_processs_result():
    check_documents(3, CLOSED, OPEN)


# ---- Padding ----


class Reading(nn.Module):
    def __init__(self, reopen=None, mix=None):
        super().__init__()
        self.words, self.layer = nn.Embedding(WORDS, 8), nn.Linear(8, 8)
        self.reopen, self.mix = reopen, mix
        self.register_buffer("far", torch.ones(99, 99, dtype=torch.bool).triu(30))

    def forward(self, input_ids, attention_mask):
        x, mask = self.layer(self.words(input_ids)), attention_mask[:, None].bool()
        if self.reopen:
            mask = mask | self.reopen(self, torch.arange(x.shape[1]))
        x = F.scaled_dot_product_attention(x, x, x, mask)
        return self.mix(x * attention_mask[..., None]) if self.mix else x


def every_32nd(module, places):
    is_global = torch.zeros_like(places, dtype=torch.bool)
    is_global[32::32] = True
    return is_global


REOPENING = {
    "far keys": lambda _, places: places - places[:, None] > 30,
    "late queries": lambda _, places: places[:, None] > 12,
    "global tokens": every_32nd,
    "a buffer": lambda module, places: module.far[: len(places), : len(places)],
}
SLIGHT = {
    "a mean": lambda x: x + x.mean(1, keepdim=True) / 20,
    "a scale": lambda x: x * (1 + 0.2 / x.shape[1]),
}


def widening(model, step):
    mask = torch.arange(24 + 16 * step) < torch.tensor([5, 20, 9, 5, 17, 24])[:, None]
    return model(torch.randint(1, WORDS, mask.shape) * mask, mask)[mask].square().mean()


def test_padding_may_matter_only_in_a_wider_batch_or_to_a_longer_row():
    def job(strategy):
        for name, reopen in REOPENING.items():
            with case(name):
                compare(strategy, partial(Reading, reopen), widening, steps=2)

    run(2, job)


def test_a_first_batch_may_have_too_little_padding_to_show_its_effect():
    def loss(model, step):
        mask = torch.arange(200) < torch.tensor([200, 199, 200, 20 if step else 199])[:, None]
        return model(torch.randint(1, WORDS, mask.shape), mask)[mask].square().mean()

    def job(strategy):
        # Its statistics are in float32, as those of many norms are.
        pooling = partial(Reading, mix=lambda x: x + x.float().mean(1, keepdim=True) / 9)
        compare(strategy, pooling, loss, steps=2)
        assert "divided by tokens" in compare(strategy, Reading, loss, steps=2)[1]

    run(2, job)


def inertness(module):
    seed(0)
    inputs = padded(width=48)
    del inputs["labels"]
    batch = PaddedBatch(type(module).forward, ((), inputs))
    return try_row(module, ROLES, batch, batch, int(batch.lengths().argmin()))[0]


@pytest.mark.parametrize("autocasts", [False, True])
def test_16_bits_hide_no_slight_effect_of_the_width(autocasts):
    dtype = torch.float32 if autocasts else torch.bfloat16
    with torch.autocast("cpu", enabled=autocasts):
        assert not inertness(Reading().to(dtype)).goes_by_shape
        for mix in SLIGHT.values():
            with pytest.raises(NotRowWise, match="other results without its padding"):
                inertness(Reading(mix=mix).to(dtype))


# ---- Counts ----


class Counting(nn.Linear):
    def __init__(self, use):
        super().__init__(6, 6)
        self.use = use

    def forward(self, x, count):
        return self.use(super().forward(x), count)


COUNTS = {
    "a pad": lambda x, count: F.pad(x, (0, 0, 0, count)),
    "a shift": lambda x, count: F.pad(x, (0, 0, count, -count)),
    "a slice": lambda x, count: x[count:],
    "a difference": lambda x, count: F.pad(x, (0, 0, max(count - 3, 0), 0)),
    "a part": lambda x, count: F.pad(x, (0, 0, count // 4, 0)),
}


def test_a_count_may_be_zero_along_the_rows_only_at_first():
    def results(use, prepare):
        seed(0)
        model = prepare(Counting(use).double())
        return [model(torch.randn(9, 6).double(), count) + 0 for count in (0, 0, 1, 2, 3, 5, 0)]

    def job(strategy):
        warnings.simplefilter("ignore")
        for name, use in COUNTS.items():
            with case(name):
                torch.testing.assert_close(
                    results(use, strategy.distribute), results(use, lambda x: x)
                )

    run(2, job)
