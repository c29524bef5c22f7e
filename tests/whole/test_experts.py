"""Mixtures of experts that sort their tokens by expert, compute, and put them back."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.experts import allow_float64
from tests.support.harness import run
from tests.support.splits import check
from tests.support.whole import ROWS, Case, check_all, seed, trial
from tests.support.whole import check as check_training

EXPERTS, CHOSEN, WIDTH, LENGTH = 4, 2, 8, 3
CAPACITY = 20  # More than a trial's rows can fill, and less than a batch's do.

pytestmark = pytest.mark.skipif(not hasattr(F, "grouped_mm"), reason="torch is too old")


def inverse_by_writing(order):
    inverse = torch.empty_like(order)
    inverse[order] = torch.arange(len(order))
    return inverse


def inverse_by_scattering(order):
    return torch.zeros_like(order).scatter(0, order, torch.arange(len(order)))


def summed(y):
    return y.view(-1, CHOSEN, WIDTH).sum(1)


def spread(index):
    return index[:, None].expand(-1, WIDTH)


def places_in_group(ids):
    ends = ids.bincount(minlength=EXPERTS).cumsum(0)
    return torch.arange(len(ids)) - F.pad(ends, (1, 0))[ids]


# Ways to write each stage. `order` is the sort's permutation, and `ids` are the sorted experts.
SOUND = {
    "take": [
        lambda x, order: x[order // CHOSEN],
        lambda x, order: x.repeat_interleave(CHOSEN, 0).index_select(0, order),
        lambda x, order: x[torch.arange(len(x)).repeat_interleave(CHOSEN)[order]],
        lambda x, order: x.gather(0, spread(order.div(CHOSEN, rounding_mode="floor"))),
    ],
    "count": [
        lambda ids, chosen: ids.float().histc(EXPERTS, 0, EXPERTS - 1),
        lambda ids, chosen: chosen.flatten().bincount(minlength=EXPERTS),
    ],
    "act": [
        lambda y, ids: y.tanh(),
        lambda y, ids: F.layer_norm(y, (WIDTH,)) * torch.linspace(1, 2, EXPERTS)[ids][:, None],
        lambda y, ids: F.silu(y).masked_fill(ids[:, None] == 0, 0).softmax(-1),
    ],
    "put": [
        lambda x, y, order: summed(torch.empty_like(y).index_copy_(0, order, y)),
        lambda x, y, order: summed(y[inverse_by_writing(order)]),
        lambda x, y, order: summed(y[inverse_by_scattering(order)]),
        lambda x, y, order: summed(y[order.argsort()]),
        lambda x, y, order: torch.zeros_like(x).index_add_(0, order // CHOSEN, y),
        lambda x, y, order: x.scatter_add(0, spread(order // CHOSEN), y),
    ],
}
# On a trial's few rows, most of these give each row the results that it gets alone.
MIXING = [
    ("count", lambda ids, chosen: ids.bincount(minlength=EXPERTS).clamp(max=CAPACITY)),
    ("count", lambda ids, chosen: ids.bincount(minlength=EXPERTS).clamp_(max=CAPACITY)),
    ("count", lambda ids, chosen: ids.float().histc(EXPERTS)),
    ("count", lambda ids, chosen: chosen.clamp(max=2).flatten().bincount(minlength=EXPERTS)),
    ("act", lambda y, ids: y * (places_in_group(ids) < CAPACITY)[:, None]),
    ("act", lambda y, ids: y * (torch.arange(len(y)) < 2 * CAPACITY)[:, None]),
    ("act", lambda y, ids: y * (torch.searchsorted(ids, ids) < 2 * CAPACITY)[:, None]),
    ("act", lambda y, ids: y * (torch.ones_like(y).cumsum(0) < 2 * CAPACITY)),
    ("act", lambda y, ids: y + 1e-12 * summed(y).repeat_interleave(CHOSEN, 0)),
    ("act", lambda y, ids: y[ids < EXPERTS]),
    ("act", lambda y, ids: F.dropout(y)),
    ("act", lambda y, ids: y + torch.rand_like(y)),
    ("put", lambda x, y, order: x + 1e-12 * summed(y)),
    ("put", lambda x, y, order: x + 1e-12 * summed(y[order])),
    ("put", lambda x, y, order: x + 1e-12 * summed(y[order.argsort(descending=True)])),
    ("put", lambda x, y, order: summed(y[order.argsort()] * (order.argsort() < 40)[:, None])),
    ("put", lambda x, y, order: summed(y[inverse_by_writing(order).clamp_(max=40)])),
    ("put", lambda x, y, order: 1e-12 * y),
]


class Mixture(nn.Module):
    def __init__(self, **stages):
        super().__init__()
        self.stages = {name: ways[0] for name, ways in SOUND.items()} | stages
        self.router = nn.Linear(WIDTH, EXPERTS)
        self.weight = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH) / 3)

    def forward(self, x):
        take, count, act, put = self.stages.values()
        x = x.flatten(0, 1)
        scores, chosen = self.router(x).softmax(1).topk(CHOSEN)
        ids, order = chosen.flatten().sort(stable=True)
        ends = count(ids, chosen).cumsum(0, dtype=torch.int32)
        y = act(F.grouped_mm(take(x, order), self.weight, offs=ends), ids)
        return put(x, y * scores.flatten()[order][:, None], order)


def tokens():
    return torch.randn(ROWS, LENGTH, WIDTH)


def any_stages(rng):
    return {name: rng.choice(ways) for name, ways in SOUND.items()}


def test_any_way_to_sort_and_unsort_is_row_wise():
    rng = random.Random(0)
    for name, ways in SOUND.items():
        for number, way in enumerate(ways):
            seed(number)
            assert not trial(Mixture(**any_stages(rng) | {name: way}), tokens()), (name, number)


def test_whatever_goes_by_a_place_in_the_sort_is_opened():
    rng = random.Random(0)
    for number, (name, way) in enumerate(MIXING):
        seed(number)
        reason = trial(Mixture(**any_stages(rng) | {name: way}), tokens())
        assert "its rows" in reason or "where a row stands" in reason, (number, reason)


def test_a_layer_may_sort_its_rows_by_any_score():
    class Sorted(nn.Linear):
        def forward(self, x):
            order = x[:, 0].argsort(descending=True)
            return super().forward(x[order])[order.argsort()]

    assert not trial(Sorted(6, 4), torch.randn(ROWS, 6))


@pytest.mark.parametrize("sizes", [(4, 3), (5, 0, 2), (1, 1, 2, 1, 2)])
def test_opened_they_gather_only_what_goes_in_and_comes_out(sizes):
    def fn(x, up, down):
        ids, order = x.detach()[:, :EXPERTS].topk(CHOSEN).indices.flatten().sort(stable=True)
        ends = ids.bincount(minlength=EXPERTS).cumsum(0, dtype=torch.int32)
        y = F.grouped_mm(x[order // CHOSEN], up, offs=ends).tanh()
        y = F.grouped_mm(y, down.mT, offs=ends) * (places_in_group(ids) < 3)[:, None]
        return x.index_add(0, order // CHOSEN, y), x.detach().histc(3, -1, 1)

    seed(0)
    shapes = (7, WIDTH), *[(EXPERTS, WIDTH, 4 * WIDTH)] * 2
    inputs = [(torch.randn(shape) / 3).requires_grad_() for shape in shapes]
    gathered = check(fn, inputs, [(0, sizes), None, None], order=1)
    assert gathered.keys() == {"aten.sort", "aten.index"}


def mixture(**stages):
    def build():
        allow_float64()
        return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(), Mixture(**stages))

    return Case(build, lambda model, _: model(tokens()).sin().mean(), steps=2)


@pytest.mark.extra_for(replicas=5)
@pytest.mark.parametrize("replicas", [3, 5])
def test_they_train_as_in_one_process_with_their_work_divided(replicas):
    cases = {"sorted": mixture(), "otherwise": mixture(**any_stages(random.Random(1)))}
    limited = mixture(act=lambda y, ids: y * (places_in_group(ids) < CAPACITY // 2)[:, None])
    check_all(replicas, cases | {"with a capacity": limited})


# ---- Transformers ----

WORDS = 400
DECODER = {"vocab_size": WORDS, "hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 2}
DECODER |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
ARCHITECTURES = {
    "Mixtral": {"num_local_experts": 4, "router_jitter_noise": 0.1},
    "Qwen3Moe": {"num_experts": 4, "moe_intermediate_size": 64, "head_dim": 8},
    "Olmoe": {"num_experts": 4, "eos_token_id": 2},
    "GptOss": {"num_local_experts": 4, "head_dim": 8, "sliding_window": 4},
    "DeepseekV3": {
        **{"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 0},
        **{"moe_intermediate_size": 64, "kv_lora_rank": 8, "q_lora_rank": 8, "v_head_dim": 8},
        **{"qk_rope_head_dim": 4, "qk_nope_head_dim": 4},
    },
}


def language_model(name, **settings):
    import transformers

    allow_float64()
    transformers.logging.set_verbosity_error()
    kind = getattr(transformers, f"{name}ForCausalLM")
    return kind(
        kind.config_class(**DECODER, **ARCHITECTURES[name], attention_dropout=0.1, **settings)
    )


def text_loss(model, step):
    words = torch.randint(3, WORDS, (ROWS, 9))
    mask = torch.arange(9) < torch.randint(3, 10, (ROWS, 1))
    return model(words, attention_mask=mask.long() if step else None, labels=words).loss


@pytest.mark.extra
@pytest.mark.parametrize("implementation", [None, "batched_mm", "eager"])
def test_so_do_the_library_models_with_and_without_a_loss_for_balance(implementation):
    build = partial(language_model, experts_implementation=implementation)
    cases = {  # They route, and compute their loss, in float32.
        (name, on): Case(
            partial(build, name, output_router_logits=on), text_loss, 1.1, 1e-5, steps=2
        )
        for name in ARCHITECTURES
        for on in (False, True)
    }
    check_all(2, cases)


@pytest.mark.extra
def test_experts_stay_row_wise_on_a_batch_that_the_library_sums_in_chunks():
    def job(strategy):
        from transformers.integrations import moe

        moe._weighted_sum.__defaults__ = (1 << 10,)  # Bytes, in place of 256 MiB.
        case = Case(partial(language_model, "Qwen3Moe"), text_loss, 1.1, 1e-5, steps=2)
        check_training(strategy, case)
        model = strategy.distribute(case.build())
        text_loss(model, 1)
        return strategy.explain(model)

    assert "Experts): opened" not in run(2, job)[0]
