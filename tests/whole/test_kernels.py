"""Kernels that torch cannot see into, and what a GPU's libraries do in a trial."""

import functools
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from shoal import ShoalError
from tests.support import kernels
from tests.support.harness import assert_all_raised, attempt, run
from tests.support.kernels import FusedBlock, norm_backward, norm_forward
from tests.support.whole import ROWS, Case, check, check_all, verdict


def on_sequences(model, step):
    return F.mse_loss(model(torch.randn(ROWS, 5, 6)), torch.randn(ROWS, 5, 6))


def blocks(**options):
    return Case(lambda: nn.Sequential(FusedBlock(**options), FusedBlock()), on_sequences)


def test_a_model_on_fused_kernels_with_their_own_backward_is_divided():
    def job(strategy):
        check(strategy, blocks())
        model = strategy.distribute(blocks().build())
        for _ in range(2):
            kernels.ROWS_SEEN.clear()
            on_sequences(model, 0).backward()
        return kernels.ROWS_SEEN

    assert run(3, job) == [[4] * 4, [4] * 4, [3] * 4]


def slightly_mixing(x, weight, out):
    norm_forward(x + 1e-10 * x.mean(0), weight, out)


def mixing_in_large_batches(x, weight, out):
    norm_forward(x - x.mean(0) * (len(x) > 40), weight, out)


def with_gradient(change):
    return lambda x, weight, grad, *rest: norm_backward(x, weight, change(grad), *rest)


def test_what_such_kernels_hide_is_found():
    hidden = {
        "less than rounding": {"forward": slightly_mixing},
        "in large batches": {"forward": mixing_in_large_batches},
        "a clamp": {"backward": with_gradient(lambda grad: grad.clip(-0.001, 0.001))},
        "a loose clamp": {"backward": with_gradient(lambda grad: grad.clip(-99, 99))},
        "a threshold": {"backward": with_gradient(lambda grad: grad * (abs(grad) > 1e-3))},
        "a mean": {"backward": with_gradient(lambda grad: grad - grad.mean(0))},
        "the count": {"backward": with_gradient(lambda grad: grad / len(grad))},
        "the largest": {"backward": with_gradient(lambda g: np.sign(g) * abs(g).max())},
    }

    def afterwards(strategy):
        for name, options in hidden.items():
            block = FusedBlock(**options)
            nn.init.zeros_(block.after.weight if "forward" in options else block.after.bias)
            assert "opened" in verdict(strategy, block, torch.randn(ROWS, 5, 6)), name

    cases = {name: blocks(**options)._replace(share=1.5) for name, options in hidden.items()}
    check_all(2, cases, afterwards)


class Around(nn.Linear):
    def __init__(self, fn):
        super().__init__(6, 6)
        self.fn = fn

    def forward(self, x):
        return self.fn(super().forward(x))


def test_a_kernel_that_mixes_along_time_is_not_divided_along_it():
    def job(strategy):
        def time_first(x):
            return x + 1e-3 * kernels.attend(x.transpose(0, 1), 0.0).transpose(0, 1)

        @torch.library.custom_op("shoal_tests::far_apart", mutates_args=())
        def far_apart(x: torch.Tensor, by_position: bool) -> torch.Tensor:
            """It mixes the batch, and on a few steps of time seems to do nothing along those."""
            result = x + x.mean(0)
            result[:, 12:-1] += 0.01 if by_position else 0.01 * x[:, 1:-12]
            return result

        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            models = time_first, lambda x: far_apart(x, False), lambda x: far_apart(x, True)
            return [verdict(strategy, Around(each), torch.randn(9, 20, 6)) for each in models]

    divided, *others = run(2, job)[0]
    assert divided == "divided along axis 1"
    assert all("has a kernel that may go by where a row stands" in each for each in others)


def test_tuning_and_dropout_inside_kernels_do_not_open_a_module():
    def job(strategy):
        @torch.library.custom_op("shoal_tests::noise", mutates_args=())
        def noise(x: torch.Tensor, is_shared: bool) -> torch.Tensor:
            return x * torch.rand(() if is_shared else x.shape)

        @functools.cache
        def tune(key):
            torch.empty(99).zero_()

        torch.set_grad_enabled(False), torch.set_default_dtype(torch.float64)
        x = torch.randn(6, 5, 6)
        model = FusedBlock()
        assert "rows that are alike" in verdict(strategy, model, x * 0 + 1)
        model(x)
        assert "(FusedBlock): divided" in strategy.explain(model)
        assert "divided" in verdict(strategy, Around(lambda x: (tune("a"), x * 2)[1]), x)
        assert "for the whole batch" in verdict(strategy, Around(lambda x: noise(x, True)), x)
        for model in Around(lambda x: noise(x, False)), FusedBlock(rate=0.5):
            assert "divided" in verdict(strategy, model, x)
            assert len(model(x[:1].expand_as(x)).unique(dim=0)) == 6

    run(2, job)


def like_cudnn(x, weights, _, flat_weights, *rest):
    out = torch.tanh(x @ weights[0].T)
    return out, out[:, -1][None].clone(), x.new_empty(0), x.new_empty(len(x) * 64), flat_weights


class Recurrent(nn.Linear):
    """It calls what `nn.RNN` does on a GPU."""

    def forward(self, x):
        flat_weights = torch.empty(0).set_(self.weight.untyped_storage())
        torch.empty((), dtype=torch.long).random_(generator=torch.default_generator).item()
        dropout_state = torch.frombuffer(bytearray(8), dtype=torch.uint8)  # It is kept in C++.
        settings = 1, 6, 0, 1, True, 0.2, True, False, [], dropout_state
        state = x.new_zeros(1, len(x), 6), None
        return torch._cudnn_rnn(x, [self.weight], 1, flat_weights, *state, *settings)[0]


def like_tf32(x, weight, bias, *rest):
    """Its operands are rounded, and its sums depend on the batch's size in their last bits."""
    x = ((x.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)
    out = torch.ops.aten._convolution(x, weight, bias, *rest, False, False, True, True)
    return out * (1 + 1e-4 * len(x) * torch.arange(out.shape[-1]).sin())


def test_cudnn_s_habits_do_not_open_a_module():
    def job(strategy):
        library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings(action="ignore"):
            library.impl("_cudnn_rnn", like_cudnn, "CPU")
            library.impl("convolution", like_tf32, "CPU")
        deep = nn.Sequential(*[nn.Conv1d(5, 5, 1) for _ in range(20)])
        models = Recurrent(6, 6), deep, nn.LSTM(6, 6, 2, batch_first=True, dropout=0.2)
        return [verdict(strategy, model, torch.randn(8, 5, 6)) for model in models]

    assert run(2, job)[0] == ["divided along axis 0"] * 3


def test_a_module_whose_trials_run_out_of_memory_still_has_its_work_divided():
    def job(strategy):
        def limited(x):
            if x.shape[0] > 2:
                raise torch.OutOfMemoryError
            return x

        model = strategy.distribute(Around(limited))
        for _ in range(20):
            model(torch.randn(2, 6))
        return strategy.explain(model)

    report = run(2, job)[0]
    assert report.startswith("100% of the work is divided")
    assert "ran out of memory in its trial" in report


def out_of_sight(x):
    return torch.ops.out_of_sight.changing(x)


@pytest.mark.parametrize("trouble", ["mixing", "memory"])
def test_a_later_trial_stops_the_job_only_if_earlier_steps_may_be_wrong(trouble):
    def job(strategy):
        steps = []

        def changing(x):
            if steps and trouble == "memory" and len(x) > 2:
                raise torch.OutOfMemoryError
            return x - x.mean(0) if steps and trouble == "mixing" else x.clone()

        library = torch.library.Library("out_of_sight", "DEF")  # As a C extension does.
        library.impl(library.define("changing(Tensor x) -> Tensor"), changing, "CPU")
        model = strategy.distribute(Around(out_of_sight).requires_grad_(False))
        for step in range(20):
            model(torch.randn(2, 6))
            steps.append(step)
        return strategy.explain(model)

    if trouble == "mixing":
        assert_all_raised(attempt(2, job), ShoalError, "resume from an earlier checkpoint")
    else:
        assert "divided along axis 0" in run(2, job)[0]
