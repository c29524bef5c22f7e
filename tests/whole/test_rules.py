"""Every rule gives plain PyTorch's results and gradients, and gathers nothing where it should."""

import math
import random
import re
import sys
from functools import partial
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal.compat import fused_loss
from shoal.compat.dispatch import schema_of
from shoal.whole.split.communicator import Communicator
from shoal.whole.split.dispatch import handler_for
from shoal.whole.split.rules.call import RULES
from tests.support.harness import run
from tests.support.splits import check, on_threads, plain, random_sizes, split

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore:reduction")
REDUCTIONS = ("none", "mean", "sum")


class Case(NamedTuple):
    """`inputs` letters each input's axes. "bt:v" holds numbers below v's length, "bt?" is a mask,
    and "bt!" needs no gradient. Nothing is gathered if the split axis is among `stays`."""

    inputs: str
    fn: object
    stays: str = "b"
    order: int = 2


def each_of(names, *args, module=torch, **kwargs):
    return lambda *xs: [getattr(module, name)(*xs, *args, **kwargs) for name in names.split()]


def reduced(loss, **options):
    return lambda *xs: [loss(*xs, reduction=each, **options) for each in REDUCTIONS]


def causal_lm(logits, labels):
    labels = labels.masked_fill(labels == 1, -100)
    shifted = logits[..., :-1, :].double().contiguous().view(-1, logits.shape[-1])
    return F.cross_entropy(shifted, labels[..., 1:].reshape(-1), reduction="sum")


def smoothed(logits, labels, weight):
    options = {"weight": weight.abs(), "ignore_index": 1}
    scores = logits.transpose(1, 2)
    return [
        reduced(F.cross_entropy, label_smoothing=s, **options)(scores, labels) for s in (0, 0.1)
    ]


def token_log_probs(logits, labels, mask):
    chosen = logits.log_softmax(-1).gather(-1, labels[..., None]).squeeze(-1)
    return chosen.mean(), -F.logsigmoid((chosen * mask).sum(-1)).mean()


def accuracy(logits, labels):
    top = (logits.topk(2).indices == labels[..., None]).any(-1)
    return (logits.argmax(-1) == labels).sum().item(), top.double().mean()


def dice(logits, labels):
    guess, truth = logits.softmax(1), F.one_hot(labels, logits.shape[1]).permute(0, 3, 1, 2)
    return 1 - (2 * (guess * truth).sum((0, 2, 3)) / (guess + truth).sum((0, 2, 3))).mean()


def diffusion(guess, noise, times, table):
    errors = F.mse_loss(guess, noise, reduction="none").mean((1, 2, 3))
    return (errors * table[times]).mean(), (table[times].view(-1, 1, 1, 1) * guess - noise).norm()


def regression(*xs, reduction):
    names = "mse_loss l1_loss smooth_l1_loss huber_loss soft_margin_loss"
    return each_of(names, module=F, reduction=reduction)(*xs)


def block(ids, mask, table, positions, w):
    x = F.embedding(ids, table, padding_idx=0) + positions
    h = F.linear(F.layer_norm(x, x.shape[-1:], w[0], w[1]), w, w[0])
    q = torch.stack([h, h.flip(-1)], 2).transpose(1, 2)
    scores = (q @ q.transpose(-1, -2)).masked_fill(mask[:, None, None], -9)
    h = (scores.softmax(-1) @ q).transpose(1, 2).flatten(2)
    return x + F.gelu(torch.cat(h.chunk(2, -1)[:1], -1)) * F.rms_norm(x, x.shape[-1:], w[0], 0.1)


def attention(q, k, v, mask):
    attend = partial(F.scaled_dot_product_attention, q, k, v)
    return attend(), attend(is_causal=True), attend(mask[:, None]), attend(k.new_ones(1, 1))


def resized(*modes, **options):
    return lambda x: [F.interpolate(x, scale_factor=1.5, mode=each, **options) for each in modes]


def pooled(dims, names):
    return lambda x: [getattr(F, f"{name}{dims}d")(x, 2) for name in names.split()]


def padded(widths):
    return lambda x: [F.pad(x, widths, mode) for mode in ("constant", "reflect", "replicate")]


def written(x, y, mask):
    x = x * 1
    x[:, 0] = y[:, 1]
    x[:, 1:].mul_(2).add_(1)
    x.transpose(0, 1)[1].fill_(3)
    x[mask] = 0.5
    x[mask] += y[mask]
    return x, (y * 1).zero_()


def by_row_numbers(x, y):
    rows = torch.arange(len(x))
    return x[rows, y], x[rows[:, None], y[:, None], torch.tensor([1, 0])], x[rows[1:] // 2 - len(x)]


def created(x):
    news = x.new_zeros(x.shape), x.new_ones(len(x)), x.new_full((len(x), 7), 2), x.new_zeros(7)
    empties = torch.empty_like(x), x.new_empty(x.shape), x.new_empty_strided(x.shape, x.stride())
    likes = torch.zeros_like(x), torch.ones_like(x, dtype=torch.int8), torch.full_like(x, 3)
    return news, likes, [each.fill_(1) for each in empties]


def over_dims(names, dims=(0, 1, -1), **options):
    forms = [{"dim": dim, "keepdim": dim == 1} for dim in dims]
    return lambda x: [each_of(names, **form, **options)(x) for form in forms]


def scattered(x, index, y):
    reduced = x.scatter_reduce(1, index, y, "amax"), x.slice_scatter(y[:, :1], 1, 0, 1)
    return x.scatter(1, index, 2.0), x.scatter_add(1, index, y), reduced


def indexed(x):
    index, y = torch.tensor([1, 0]), x[:, :2] * 2
    changed = x.index_add(1, index, y), x.index_copy(1, index, y), x.index_fill(1, index, 3)
    return changed, x.index_select(1, index)


def quantised(x):
    x, scales, zeros = x.float(), torch.full(x.shape[1:], 0.25), torch.zeros(x.shape[1:]).int()
    return (
        torch.fake_quantize_per_tensor_affine(x, 0.25, 0, -4, 3),
        torch.fake_quantize_per_tensor_affine(x, scales[0], zeros[0], -4, 3),
        torch.fake_quantize_per_channel_affine(x, scales, zeros, 1, -4, 3),
    )


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sign()

    @staticmethod
    def backward(ctx, grad):
        grad = grad.clone()
        grad[ctx.saved_tensors[0].abs() > 1] = 0
        return grad


class Reversible(torch.autograd.Function):
    """Its backward works out its input again, and runs a backward of its own."""

    @staticmethod
    def forward(ctx, x, y, w):
        x = x + (y @ w).tanh()
        ctx.save_for_backward(x, y + x.sin(), w)
        return x, y + x.sin()

    @staticmethod
    def backward(ctx, grad_x, grad_y):
        x, y, w = (each.detach() for each in ctx.saved_tensors)
        y, grad_x = y - x.sin(), grad_x + grad_y * x.cos()
        with torch.enable_grad():
            (y.requires_grad_() @ w.requires_grad_()).tanh().backward(grad_x)
        return grad_x, grad_y + y.grad, w.grad


ACTIVATIONS = """relu gelu silu elu mish softplus softshrink hardshrink hardtanh hardswish
leaky_relu logsigmoid"""
POOLS = "avg_pool max_pool adaptive_avg_pool"

CASES = {
    # Language models
    "causal language model": Case("btv bt:v", causal_lm),
    "weighted and smoothed": Case("btv bt:v v!", smoothed),
    "classes": Case("bv b:v v!", reduced(F.cross_entropy, ignore_index=0)),
    "soft targets": Case("bv bv", reduced(F.cross_entropy, label_smoothing=0.1)),
    "log-probabilities": Case("btv bt:v bt?", token_log_probs, "bt"),
    "distillation": Case("btv btv", reduced(F.kl_div, log_target=True), "btv"),
    "accuracy": Case("btv bt:v", accuracy, "bt"),
    "selected": Case("btv bt:v bt?", lambda x, y, m: F.nll_loss(x[m], y[m], reduction="sum")),
    "selected twice": Case("btv bt?", lambda x, m: x[m].tanh()[x[m][:, 0] > -9].sum() + x.sum()),
    # Images
    "dice": Case("bchw bhw:c", dice, "bhw"),
    "pixel classes": Case("bchw bhw:c c!", reduced(F.nll_loss, ignore_index=1), "bhw"),
    "pixel labels": Case(
        "bhw bhw", reduced(F.binary_cross_entropy_with_logits, pos_weight=torch.tensor(2.0)), "bhw"
    ),
    "probabilities": Case(
        "bh bh", lambda *xs: reduced(F.binary_cross_entropy)(*map(torch.sigmoid, xs)), "bh"
    ),
    "diffusion": Case("bchw bchw! b:n n!", diffusion),
    "regression": Case("bh bh!", reduced(regression), "bh"),
    "resized lines": Case("bcw", resized("nearest", "linear")),
    "resized images": Case("bchw", resized("nearest", "nearest-exact", "bilinear", "bicubic")),
    "antialiased": Case("bchw", resized("bilinear", "bicubic", antialias=True)),
    "resized volumes": Case("bcdhw", resized("nearest", "trilinear")),
    "pooled images": Case("bchw", pooled(2, f"{POOLS} adaptive_max_pool")),
    "pooled volumes": Case("bcdhw", pooled(3, POOLS)),
    "padded lines": Case("bcw", padded((1, 1)), "bc"),
    "padded images": Case("bchw", padded((1, 0, 1, 1)), "bc"),
    "shuffled": Case("b4hw", lambda x: F.pixel_unshuffle(F.pixel_shuffle(x, 2).tanh(), 2)),
    "warped": Case("bchw bhw2", partial(F.grid_sample, align_corners=False), order=1),
    "padded volumes": Case("bcdhw", padded((1, 0) * 3), "bc", 1),
    "patches": Case("bchw", lambda x: F.fold(F.unfold(x, 2).tanh(), x.shape[2:], 2), order=1),
    "shuffled channels": Case("b4hw", lambda x: F.channel_shuffle(x, 2), order=1),
    "warped volume": Case("bcthw bthw3", partial(F.grid_sample, align_corners=False), order=1),
    "convolution": Case("bchw oc22 o", F.conv2d),
    "group norm": Case("b4hw 4 4", lambda x, w, b: F.group_norm(x, 2, w, b)),
    # Opened models
    "transformer block": Case("bt:v bt? vd td dd", block),
    "attention": Case("bhtd bhtd bhtd btt!", attention, order=1),
    "layer norm": Case("btd d d", lambda x, w, b: F.layer_norm(x, w.shape, w, b), "bt"),
    "linear": Case("bi oi o", lambda x, w, b: (F.linear(x, w, b), F.linear(x, w)), "bi"),
    "batched products": Case("bik bkj", lambda x, y: torch.baddbmm(x @ y, x, y, beta=2), "bik"),
    "distances": Case(
        "bpd brd", partial(torch.cdist, compute_mode="use_mm_for_euclid_dist"), "b", 1
    ),
    "straight through": Case("bd", StraightThrough.apply, order=1),
    "reversible": Case("bd bd dd", Reversible.apply, order=1),
    "quantised": Case("bd!", quantised, order=0),
    "binned": Case("b:v", lambda i: (torch.bucketize(i, torch.arange(2)), torch.isin(i, 1))),
    "spectra": Case("btd", lambda x: (torch.fft.irfft(torch.fft.rfft(x)), torch.fft.fft2(x).real)),
    "crossed": Case("b3 b3", torch.linalg.cross, order=1),
    "range": Case("bd!", lambda x: x.aminmax(dim=1)),
    "vectors": Case("bk k b", lambda x, v, u: (x @ v) @ u, "bk"),
    "activations": Case("bd", each_of(ACTIVATIONS, module=F), "bd"),
    "more activations": Case(
        "b4 4",
        lambda x, w: (F.prelu(x, w), F.glu(x), F.hardsigmoid(x), F.threshold(x, 0.1, 2)),
        order=1,
    ),
    "choices": Case(
        "bd d bd?",
        lambda x, y, m: (x.where(m, y), x.lerp(y, 0.3), x.max(y), x.detach() // 0.3),
        "bd",
    ),
    "dropout's gradient": Case("bd bd?", lambda g, m: aten.native_dropout_backward(g, m, 2), "bd"),
    "complex": Case("bd bd", lambda x, y: (torch.complex(x, y) * torch.polar(x, y)).abs(), "bd", 0),
    "conversions": Case("bd", lambda x: (x.float(), x.to(torch.int32), x.T.bfloat16()), "bd", 0),
    "integer division": Case("bd:v", lambda x: (7 // (x + 1), 7 % (x + 1)), "bd"),
    "comparisons": Case("bd", lambda x: (torch.equal(x, x + 0), torch.equal(x, x.relu())), "bd"),
    "created": Case("bd", created, "bd"),
    "written": Case("bd bd b?", written),
    # Views, and work along another axis
    "views": Case(
        "btd",
        lambda x: (x.flatten(), x.mT[:, 1], x[None].expand(2, *x.shape), x.unbind(1), x[:, ::2]),
    ),
    "some rows": Case("btv", lambda x: x[1:, 1:].log_softmax(-1)[:-1].sum() + x[:2].exp().sum()),
    "halves": Case("btv", lambda x: [each.exp().sum() for each in x.chunk(2)]),
    "windows": Case("btd", lambda x: x.unfold(1, 2, 1), "bd", 1),
    "joined": Case("btd btd", lambda *xs: (torch.cat(xs, 1), torch.stack(xs, 1)), "bd"),
    "rearranged": Case("btd", lambda x: (x.roll(1, 1), x.repeat(1, 2, 1), x.tril(), x.triu(1))),
    "scans": Case("btd", each_of("cumsum cumprod cummax cummin logcumsumexp softmax", 1), "bd", 1),
    "safe softmax": Case("btd", lambda x: aten._safe_softmax(x, 1), "bd"),
    "ranked": Case("btd", lambda x: (each_of("sort median mode", 1)(x), x.kthvalue(2, 1)), "bd"),
    "scattered": Case("bv bv:v bv", scattered),
    "indexed": Case("btd", indexed, "bd"),
    # Indexing
    "columns": Case("btdv 2:d 2:v", lambda x, i, j: (x[:, :, i, j], x[:, i % 2, :, j]), "b"),
    "rows after indices": Case("tdbv 2:d 2:v", lambda x, i, j: (x[:, i], x[:, i, :, j])),
    "row numbers": Case("btd b:t", by_row_numbers),
    "any rows": Case("bd n:b", lambda x, rows: x[rows], "d"),
    "table": Case("b:v vd", lambda i, table: (table[i], table.T[:, i], table.index_select(0, i))),
    "rows in order": Case("bd", lambda x: x.index_select(0, torch.arange(1, len(x)))),
    "mask after an axis": Case("tbd bd?", lambda x, m: x[:, m]),
    "masked": Case("bd b1?", lambda x, m: (x.masked_select(m), x.masked_scatter(m, x * 2)), ""),
    "masked and restored": Case("bd bd?", lambda x, m: x.masked_scatter(m, x[m].exp())),
    # Reductions
    "sums": Case("btd", over_dims("sum nansum mean", (0, 1, (0, 2), None)), "btd"),
    "extremes": Case("btd", over_dims("amax amin max min argmax argmin logsumexp"), "btd"),
    "moments": Case("btd", over_dims("var std var_mean std_mean", (0, (1, 2), None)), "btd"),
    "norms": Case("bd", lambda x: [(x.norm(p), x.norm(p, 0)) for p in (0, 1, 2, torch.inf)], "bd"),
    "products": Case("bd", over_dims("prod"), "bd", 0),
    "everything": Case("bd", each_of("max min argmax argmin prod count_nonzero"), order=0),
    "truths": Case("bd?", lambda m: (over_dims("any all sum")(m), m.any(), m.all()), "bd"),
    "checks": Case("bd?", each_of("_is_any_true _is_all_true", module=aten), "bd"),
}


def make_input(spec, lengths):
    letters, _, limit = spec.rstrip("?!").partition(":")
    shape = [lengths.get(letter) or int(letter) for letter in letters]
    if limit:
        return torch.randint(lengths[limit], shape)
    if spec.endswith("?"):
        return torch.rand(shape) < 0.7
    return torch.randn(shape, dtype=torch.float64, requires_grad=not spec.endswith("!"))


def check_case(case, lengths, letter, sizes, is_split):
    """Split along `letter` the first input that has it, and those others that `is_split` picks."""
    specs, divisions = case.inputs.split(), []
    for spec in specs:
        axis = spec.partition(":")[0].find(letter)
        divisions.append(
            (axis, sizes) if axis >= 0 and (not any(divisions) or is_split()) else None
        )
    inputs = [make_input(spec, lengths) for spec in specs]
    return check(case.fn, inputs, divisions, case.order)


def letters_of(case):
    return sorted(filter(str.isalpha, {c for s in case.inputs.split() for c in s.split(":")[0]}))


def usual_lengths(case):
    return {letter: 3 for letter in case.inputs if letter.isalpha()} | {"b": 7}


@pytest.mark.parametrize("name", CASES)
@settings(max_examples=4)
@given(seed=st.integers(0, 2**32), replicas=st.integers(2, 4))
def test_rules_are_right_for_any_axis_and_shares(name, seed, replicas):
    case, rng = CASES[name], random.Random(f"{name}{seed}")
    torch.manual_seed(seed)
    lengths = {letter: rng.randint(2, 5) for letter in usual_lengths(case)}
    letter = rng.choice(["b", *letters_of(case)])
    sizes = random_sizes(rng, lengths[letter], replicas)
    check_case(case, lengths, letter, sizes, lambda: rng.random() < 0.6)


DRAWS = {
    "dropout": lambda x: F.dropout(x, 0.5),
    "dropout of a transpose": lambda x: F.dropout(x.transpose(0, 2), 0.5),
    "dropout of channels": lambda x: F.dropout1d(x, 0.5),
    "fused dropout": lambda x: torch.native_dropout(x, 0.5, True),
    "attention": lambda x: F.scaled_dot_product_attention(*[x[:, None]] * 3, dropout_p=0.5),
    "like": lambda x: (torch.rand_like(x), torch.randn_like(x), torch.randint_like(x, 9)),
    "by value": lambda x: (torch.bernoulli(x.sigmoid()), torch.normal(x, 2.0)),
    "in place": lambda x: (x.clone().uniform_(), x.clone().normal_(), x.clone().random_(9)),
    "gumbel": F.gumbel_softmax,
    "without a rule": lambda x: torch.multinomial(x[:, 0].softmax(-1), 1),
}


def _draw(strategy):
    for name, fn in DRAWS.items():
        communicator, outcomes = Communicator(strategy._replica.group), []
        for prepare in (torch.clone, partial(split, communicator=communicator, sizes=(5, 0, 2))):
            torch.manual_seed(0)
            results = fn(prepare(torch.randn(7, 3, 4)))
            assert bool(communicator.gathered) == (name == "without a rule" and bool(outcomes)), (
                name
            )
            results = results if isinstance(results, tuple) else [results]
            outcomes.append([*map(plain, results), torch.rand(3)])
        torch.testing.assert_close(*outcomes, msg=name)


def test_random_operators_draw_what_one_process_does():
    run(3, _draw)


@pytest.mark.slow
def test_no_case_gathers_and_together_they_use_every_rule(monkeypatch):
    used = set()

    def spy(op):
        used.add(schema_of(op).name.removesuffix("_"))
        return handler_for(op)

    monkeypatch.setattr("shoal.whole.split.tensor.handler_for", spy)
    torch.manual_seed(0)
    gathered = {}
    for name, case in CASES.items():
        first_order = case._replace(order=min(case.order, 1))
        for letter in case.stays:
            lengths = usual_lengths(case) | {"b": 3, letter: 7}
            for others in {True, len(case.inputs.split()) == 1}:
                found = check_case(
                    first_order, lengths, letter, (5, 0, 2), lambda both=others: both
                )
                gathered |= {(name, letter, others): found} if found else {}
    assert not gathered

    ones = torch.ones(7, 3, 4)
    on_threads(1, lambda c: [fn(split(ones, c, (7,))) for fn in DRAWS.values()])
    # `test_attention.py` runs those that only GPUs have.
    on_gpus = re.compile(r"aten\._(fused_rms_norm|scaled_dot_product_\w+_attention)(_backward)?")
    used |= {"aten.histc", "aten._grouped_mm"}  # In `test_experts.py`.
    used |= {fused_loss.REDUCED, fused_loss.UNREDUCED}  # In `test_heads.py`.
    elsewhere = "bincount _ctc_loss _ctc_loss_backward native_batch_norm native_batch_norm_backward"
    used |= {f"aten.{name}" for name in elsewhere.split()}  # In `test_channels.py`.
    unused = sorted(name for name in RULES.keys() - used if not on_gpus.fullmatch(name))
    assert not unused, unused


def test_the_gradient_of_a_sum_over_rows_stays_split():
    def replica(communicator):
        logits = split(torch.ones(7, 3, 5), communicator, (4, 3)).requires_grad_()
        log_probs = logits.log_softmax(-1)
        chosen = log_probs.gather(-1, torch.zeros(7, 3, 1, dtype=torch.long))
        return torch.autograd.grad(chosen.sum(), log_probs)[0].own_rows().shape

    assert on_threads(2, replica) == [(4, 3, 5), (3, 3, 5)]


def test_a_remembered_choice_is_used_only_for_operands_like_those_it_was_made_for():
    def fn(x, y):
        forms = (x, y), (x.T, y), (x, y.T), (x, y[:1]), (x.float(), y), (x * 2, y * 2)
        return [(a * b, torch.cat([b, a])[-2:], a.softmax(d)) for a, b in forms for d in (0, 1)]

    inputs = [torch.randn(4, 4, dtype=torch.float64) for _ in range(2)]
    for division in (0, (3, 1)), (1, (3, 1)), (0, (0, 4)), None:
        check(fn, inputs, [(0, (3, 1)), division], 0)
    check(lambda x: (x * 0, (x * inputs[1].to_sparse()).to_dense()), inputs[:1], [(0, (3, 1))], 0)


def test_an_operator_that_has_run_before_makes_few_python_calls():
    def replica(communicator):
        x, calls = split(torch.ones(4, 3), communicator, (4,)), []
        for _ in range(2):
            calls.clear()
            sys.setprofile(lambda frame, event, _: calls.append(event))
            (x.T * 2).softmax(0)
            sys.setprofile(None)
        return calls.count("call")

    assert on_threads(1, replica)[0] < 3 * 20


def test_half_precision_losses_are_summed_without_overflow():
    logits, labels = torch.zeros(40_000, 9, dtype=torch.float16), torch.zeros(40_000).long()

    def replica(communicator):
        ours = split(logits, communicator, (39_000, 1_000))
        return F.cross_entropy(ours, labels).item(), (ours + 2).mean().item()

    assert on_threads(2, replica) == [(pytest.approx(math.log(9), rel=1e-3), 2)] * 2
