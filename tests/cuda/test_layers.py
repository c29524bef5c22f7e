"""Layers that have kernels of their own on a GPU: each is divided, and equals one process.

These run on two processes, which share the GPU if there is only one. The simulation has neither
cuDNN, flash attention nor Triton, and runs the same models on plain operators.
"""

import copy
import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shoal
from tests.support import cuda
from tests.support.harness import assert_all_raised

pytestmark = pytest.mark.slow

ROWS = 6
BACKEND = "inductor" if cuda.REAL_GPUS else "aot_eager"


def on_two(job):
    return cuda.run(2, job, gpus=cuda.at_most(2))


def sequences(length=5):
    return torch.randn(ROWS, length, 32, device="cuda")


def assert_divided_and_right(strategy, model, tolerance, length=5, wrap=lambda model: model):
    """Gradients may differ by `tolerance` of their norm."""
    plain = copy.deepcopy(model.cuda()).cuda()  # Moving it again packs cuDNN's weights.
    divided = wrap(strategy.distribute(model))
    for _ in range(3):
        x, found = sequences(length), []
        for each in (plain, divided):
            each.zero_grad()
            F.mse_loss(each(x).float(), x.flip(1)).backward()
            found.append(torch.cat([p.grad.flatten() for p in each.parameters()]))
        assert (found[0] - found[1]).norm() < tolerance * found[0].norm()
    report = strategy.explain(model)
    assert report.startswith("100% of the work is divided"), report
    assert "Nothing large was gathered" in report, report
    return report


class Recurrent(nn.Module):
    def __init__(self, batch_first=True, **options):
        super().__init__()
        self.lstm = nn.LSTM(32, 32, 2, batch_first=batch_first, **options)

    def forward(self, x):
        if self.lstm.batch_first:
            return self.lstm(x)[0]
        return self.lstm(x.transpose(0, 1))[0].transpose(0, 1)


def test_an_lstm():
    def job(strategy):
        torch.manual_seed(0)
        for batch_first in (True, False):
            assert "opened" not in assert_divided_and_right(strategy, Recurrent(batch_first), 1e-2)

    on_two(job)


class Attention(nn.Module):
    def __init__(self, rate=0.0, is_opened=False):
        super().__init__()
        self.norm, self.qkv, self.out = nn.RMSNorm(32), nn.Linear(32, 96), nn.Linear(32, 32)
        self.rate, self.is_opened = rate, is_opened

    def forward(self, x):
        with torch.autocast("cuda", torch.bfloat16):
            qkv = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
            mixed = F.scaled_dot_product_attention(*qkv, dropout_p=self.rate, is_causal=True)
            result = self.out(mixed.transpose(1, 2).flatten(2)).float()
        result = F.rms_norm(x + result, [32])
        return result - result.mean() if self.is_opened else result


@pytest.mark.parametrize(
    "kernel", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION"] if cuda.REAL_GPUS else ["MATH"]
)
def test_fused_attention_in_a_row_wise_module_and_in_an_opened_one(kernel):
    def job(strategy):
        torch.manual_seed(0)
        with nn.attention.sdpa_kernel(getattr(nn.attention.SDPBackend, kernel)):
            for is_opened in (False, True):
                model = Attention(is_opened=is_opened)
                report = assert_divided_and_right(strategy, model, 5e-2, length=192)
                assert ("opened" in report) == is_opened, report

    on_two(job)


@pytest.mark.skipif(not cuda.THOROUGH, reason="costly; set ALL_CUDA_TESTS=1")
def test_triton_through_the_compiler():
    def job(strategy):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.LayerNorm(64), nn.Linear(64, 32))
        assert_divided_and_right(
            strategy, model, 1e-3, wrap=lambda model: torch.compile(model, backend=BACKEND)
        )

    on_two(job)


def test_dropout_gives_each_row_a_mask_and_leaves_replicas_in_step():
    def job(strategy):
        torch.manual_seed(0)
        alike = sequences()[:1].repeat(ROWS, 1, 1)
        plain = nn.Sequential(nn.Linear(32, 32), nn.Dropout())
        for model in plain, Recurrent(dropout=0.5), Attention(rate=0.5):
            with cuda.case(repr(model)):
                strategy.distribute(model.cuda())
                # The sixteenth call has a second trial.
                results = torch.cat([model(alike) for _ in range(18 if cuda.THOROUGH else 2)])
                results.square().mean().backward()
                assert len({repr(row) for row in results.tolist()}) == len(results)
                assert "opened" not in strategy.explain(model), strategy.explain(model)
        return torch.rand(1, device="cuda").item()

    assert len(set(on_two(job))) == 1


@cuda.only_simulated
def test_a_trial_does_not_count_on_dropout_at_a_rate_of_zero():
    """CUDA's kernel keeps an element if a draw from (0, 1] is below 1 - p."""

    def job(strategy):
        def unlucky(values, p, train):
            kept = torch.ones_like(values, dtype=torch.bool)
            kept[0] = train is False
            return values * kept, kept

        library = torch.library.Library("aten", "IMPL")
        library.impl("native_dropout", unlucky, "CUDA", allow_override=True)
        model = strategy.distribute(nn.Sequential(nn.Linear(32, 32), nn.Dropout()).cuda())
        model(sequences())
        return strategy.explain(model)

    assert "opened" not in on_two(job)[0]


@cuda.only_simulated
def test_buffers_that_undivided_code_updates_may_differ_by_rounding_but_cannot_drift_unseen():
    class Averaging(nn.Linear):
        def forward(self, x):
            self.average += 1 + self.error * int(os.environ["RANK"])  # As atomic adds might.
            return super().forward(x)

    def job(strategy, error):
        model = Averaging(32, 32)
        model.error, model.average = error, nn.Buffer(torch.zeros(4))
        optimizer = torch.optim.SGD(strategy.distribute(model.cuda()).parameters(), 0.1)
        torch.manual_seed(0)
        for _ in range(9):
            model(sequences()).mean().backward()
            optimizer.step()

    cuda.run(2, job, 1e-6)
    assert_all_raised(cuda.attempt(2, job, 1e-2), shoal.MismatchError, "`average`")
