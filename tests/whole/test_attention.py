"""Flash attention under Transformers, flex attention, and CUDA's fused operators."""

import copy
import warnings

import pytest
import torch
from torch import nn

from shoal.whole import boundary
from tests.support import attention
from tests.support.harness import case, run
from tests.support.whole import ROWS, Case, check, seed

pytestmark = pytest.mark.slow


def test_transformers_flash_attention_gets_only_a_replicas_rows():
    def loss(model, step):
        tokens = torch.randint(50, (ROWS, 9))
        kept = torch.arange(9) < torch.randint(2, 10, (ROWS, 1)) + 9 * (step == 1)
        return model(tokens, kept.long(), labels=tokens.masked_fill(~kept, -100)).loss

    def job(strategy):
        check(strategy, Case(attention.llama_on_flash, loss, tolerance=1e-5, steps=3))
        model = strategy.distribute(attention.llama_on_flash())
        attention.ROWS_SEEN.clear()
        loss(model, 0)
        seen = attention.ROWS_SEEN[:]

        # Positions that start again divide a row into documents, but only in a batch of one row.
        tokens, packed = torch.randint(50, (2, 6)), torch.tensor([[0, 1, 2, 0, 1, 2]] * 2)
        plain = copy.deepcopy(model)
        with warnings.catch_warnings(action="ignore"):
            results = [each(tokens, position_ids=packed).logits for each in (model, plain)]
        torch.testing.assert_close(*results)

        noisy = strategy.distribute(attention.llama_on_flash(attention_dropout=0.5))
        tokens, kept = torch.arange(9).repeat(4, 1), (torch.arange(9) < 8).repeat(4, 1)
        assert len(noisy(tokens, kept.long()).logits.unique(dim=0)) == 4
        return seen, torch.rand(()).item()

    (first, draw), (second, other_draw) = run(2, job)
    assert (first, second, draw) == ([6, 6], [5, 5], other_draw)


class Flex(nn.Linear):
    """`options(self, x)` gives more of `flex_attention`'s arguments."""

    def __init__(self, attend, options=lambda self, x: {}):
        super().__init__(8, 8)
        self.attend, self.options, self.layer = attend, options, nn.Linear(8, 8)

    def forward(self, x, mask=None):
        query = self.layer(x).unflatten(-1, (2, 4)).transpose(1, 2)
        result = self.attend(query, query, query, **{"block_mask": mask} | self.options(self, x))
        return super().forward(result.transpose(1, 2).flatten(2))


def test_flex_attention_is_divided_unless_it_goes_by_the_rows_number():
    def job(strategy):
        from torch.nn.attention import flex_attention as flex

        def causal(row, head, query, key):
            return query >= key

        def padded(row, head, query, key):
            return key < lengths[row]

        def mask(rule, rows=None):
            return flex.create_block_mask(rule, rows, None, 6, 6, "cpu")

        def made_inside(self, x):
            return {"block_mask": mask(flex.and_masks(causal, causal))}

        def by_row(self, x):
            return {"score_mod": lambda score, row, *_: score * lengths[row]}

        def centred(*qkv, **options):
            return (result := plain(*qkv, **options)) - result.mean()

        boundary.SMALL = 0  # So a layer's results stay split.
        torch.set_grad_enabled(False)  # It has no backward on a CPU.
        warnings.simplefilter("ignore")
        seed(0)
        x, lengths, plain = torch.randn(5, 6, 8), torch.arange(2, 7), flex.flex_attention
        cases = {
            "compiled": (Flex(torch.compile(plain, backend="eager")), None),
            "a mask made inside": (Flex(plain, made_inside), None),
            "a mask for each row": (Flex(plain), mask(padded, 5)),
            "a score by row": (Flex(plain, by_row), None),
            "opened for another reason": (Flex(centred), None),
        }
        verdicts = []
        for name, (model, given) in cases.items():
            with case(name):
                expected = model(x, given)
                torch.testing.assert_close(strategy.distribute(model)(x, given), expected)
                verdicts.append(strategy.explain(model).splitlines()[1].partition("): ")[2])
        # Its trial ends before the call, so nothing shows that it needs plain tensors.
        talkative = strategy.distribute(Flex(plain, lambda self, x: print(end="") or {}))
        with pytest.raises(Exception, match="Call that code in a small module of its own"):
            talkative(x)
        return verdicts

    *divided, opened, mixing = run(2, job)[0]
    assert "combines its rows" in mixing
    assert divided == ["divided along axis 0"] * 3
    assert "goes by the row's number" in opened


class Opened(nn.Module):
    def __init__(self, operator):
        super().__init__()
        self.layer, self.norm, self.operator = nn.Linear(6, 8), nn.RMSNorm(8), operator

    def forward(self, x):
        query = self.layer(x).unflatten(-1, (2, 4)).transpose(1, 2)
        bias = x[:, None, None, :, 0].expand(-1, 2, 5, 5)
        result = self.operator(query, query.sin(), query.cos(), bias)[0]
        return attention.RmsNorm.apply(result.transpose(1, 2).flatten(2), self.norm.weight).mean()


def test_cudas_fused_operators_gather_nothing_in_an_opened_module():
    def job(strategy):
        library = attention.cudas_operators_on_the_cpu()
        operators = {
            "flash": lambda *qkv: torch._scaled_dot_product_flash_attention(*qkv[:3]),
            "efficient": lambda *qkv: torch._scaled_dot_product_efficient_attention(*qkv, True),
            "cudnn": lambda *qkv: torch._scaled_dot_product_cudnn_attention(*qkv, True),
        }

        def loss(model, step):
            models.append(model)
            return model(torch.randn(ROWS, 5, 6))

        for name, operator in operators.items():
            with case(name):
                models = []
                check(strategy, Case(lambda operator=operator: Opened(operator), loss, steps=2))
                report = strategy.explain(models[-1])
                assert "opened" in report, report
                assert "Nothing large was gathered" in report, report
        del library

    run(3, job)
