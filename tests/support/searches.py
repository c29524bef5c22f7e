"""Tiny language models, and searches on which replicas finish at unlike times."""

import copy
import random
import warnings
from unittest import mock

import torch

from shoal.whole import generation
from shoal.whole.report import Report
from tests.support.harness import case
from tests.support.whole import seed

WORDS = 24
SIZES = {"vocab_size": WORDS, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
DECODER = SIZES | {"intermediate_size": 24, "num_key_value_heads": 1, "initializer_range": 0.5}
T5 = {"d_kv": 8, "d_ff": 24, "num_decoder_layers": 1, "decoder_start_token_id": 0}
BART = {"decoder_layers": 1, "decoder_attention_heads": 2, "init_std": 0.5}
MODELS = {
    "LlamaForCausalLM": DECODER,
    "MistralForCausalLM": DECODER | {"sliding_window": 8},
    "MixtralForCausalLM": DECODER | {"num_local_experts": 3, "experts_implementation": "eager"},
    "GPT2LMHeadModel": SIZES | {"initializer_range": 0.5},
    "T5ForConditionalGeneration": SIZES | T5,
    "BartForConditionalGeneration": SIZES | BART | {"encoder_ffn_dim": 8, "decoder_ffn_dim": 8},
}
TWO_LAYERS = DECODER | {"num_hidden_layers": 2}
MAMBA = {"vocab_size": WORDS, "hidden_size": 16, "num_hidden_layers": 1, "initializer_range": 0.5}
JAMBA = {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "mamba_d_state": 4}
RECURRENT = {
    "MambaForCausalLM": MAMBA,
    "JambaForCausalLM": TWO_LAYERS | JAMBA,
    "Lfm2ForCausalLM": TWO_LAYERS | {"layer_types": ["conv", "full_attention"]},
}
ENDLESS = {"max_new_tokens": 5, "min_new_tokens": 5, "pad_token_id": 0}


def twins(strategy, name="LlamaForCausalLM", **settings):
    import transformers

    transformers.logging.set_verbosity_error()
    torch.set_default_dtype(torch.float64)
    warnings.simplefilter("ignore", UserWarning)
    seed(0)
    kind = getattr(transformers, name)
    plain = kind(kind.config_class(**(MODELS | RECURRENT)[name] | settings)).eval()
    return plain, strategy.distribute(copy.deepcopy(plain))


def prompts(rows, width=6):
    """Each is padded on the left, by an amount of its own."""
    mask = torch.arange(width) >= torch.randint(1, width - 1, (rows, 1))
    return {"input_ids": torch.randint(3, WORDS, mask.shape) * mask, "attention_mask": mask.long()}


def is_apart(plain, model, *args, **kwargs):
    """Require one process's tokens and next draw. Returns whether Shoal saw no call of a module."""
    seed(1)
    expected = plain.generate(*args, **kwargs), torch.rand(())
    seed(1)
    run = Report.run
    with mock.patch.object(Report, "run", autospec=True, side_effect=run) as spy:
        result = model.generate(*args, **kwargs), torch.rand(())
    torch.testing.assert_close(result, expected, rtol=0, atol=0)
    return not spy.called


@mock.patch.object(generation, "_TOKENS_A_MEETING", 2)
def random_searches(strategy, name, rows, count):
    """Returns in how many the first replica finished before the last."""
    plain, model = twins(strategy, name)
    chance, uneven = random.Random(0), 0
    for beams in 1, 2:
        is_apart(plain, model, **prompts(rows), num_beams=beams, **ENDLESS)
        for number in range(count):
            seed(number)
            batch = prompts(rows)
            options = {
                "num_beams": beams,
                "num_return_sequences": chance.randint(1, beams),
                "early_stopping": beams > 1 and chance.choice([True, False, "never"]),
                "eos_token_id": chance.sample(range(1, WORDS), chance.randint(3, 9)),
                "pad_token_id": chance.choice([None, 0, 1]),
                "repetition_penalty": chance.choice([1.0, 1.5]),
                "max_new_tokens": 5,
            }
            with case((name, number, options)):
                is_divisible = beams == 1 or rows % strategy.num_replicas == 0
                assert is_apart(plain, model, **batch, **options) == is_divisible
            first = {key: each[: rows // strategy.num_replicas] for key, each in batch.items()}
            widths = {plain.generate(**each, **options).shape[1] for each in (batch, first)}
            uneven += len(widths) > 1
    return uneven
