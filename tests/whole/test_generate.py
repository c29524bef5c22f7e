"""Transformers' `generate`, under each way of choosing tokens."""

import re
import warnings

import pytest
import torch

from tests.support.harness import case, run
from tests.support.whole import Multiplications, seed

WORDS, LENGTH = 6000, 7  # Enough words for six rows of logits to stay split.
SIZES = {"vocab_size": WORDS, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = SIZES | {"intermediate_size": 24, "num_key_value_heads": 1}
T5 = {"d_kv": 8, "d_ff": 24, "num_decoder_layers": 2, "decoder_start_token_id": 0}
MODELS = {
    "MistralForCausalLM": DECODER | {"sliding_window": 10},
    "GPT2LMHeadModel": SIZES,
    "T5ForConditionalGeneration": SIZES | T5,
}
CHOICES = {"aten.argmax", "aten.multinomial", "aten.topk", "aten.gather"}
WAYS = [
    {},
    {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.2},
    {"num_beams": 3},
    {"num_beams": 2, "do_sample": True},
]


def generated(model, rows, options):
    seed(1)
    mask = torch.arange(LENGTH) >= torch.arange(rows)[:, None] % 4 * (
        torch.arange(rows)[:, None] < 4
    )
    prompts = {"input_ids": torch.randint(3, WORDS, (rows, LENGTH)), "attention_mask": mask.long()}
    with Multiplications() as work:
        tokens = model.generate(**prompts, max_new_tokens=8, pad_token_id=0, **options)
    return (tokens, torch.rand(())), work.count


@pytest.mark.extra
@pytest.mark.parametrize(("replicas", "rows"), [(2, 8), (3, 7)])
def test_the_tokens_are_one_process_s_and_the_cache_stays_divided(replicas, rows):
    """Only the first replicas' prompts are padded. Three replicas cut through a prompt's beams."""

    def job(strategy):
        import transformers

        transformers.logging.set_verbosity_error()
        torch.set_default_dtype(torch.float64)
        warnings.simplefilter("ignore" if replicas == 3 else "error", UserWarning)
        for name, settings in MODELS.items():
            kind = getattr(transformers, name)
            plain, model = [(seed(0), kind(kind.config_class(**settings)).eval())[1] for _ in "ab"]
            strategy.distribute(model)
            for options in WAYS:
                with case((name, options)):
                    expected, all_work = generated(plain, rows, options)
                    result, own_work = generated(model, rows, options)
                    torch.testing.assert_close(result, expected, rtol=0, atol=0)
                    assert own_work <= 0.6 * all_work
            report = strategy.explain(model)
            assert "opened" not in report, report
            if replicas == 2:
                reasons = re.findall(r"^  (.+): [\d.]+ .iB$", report, re.MULTILINE)
                assert set(reasons) <= CHOICES, report

    run(replicas, job)
