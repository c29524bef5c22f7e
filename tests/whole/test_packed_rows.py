"""Transformers' padding-free batches, whose one row is cut between its documents."""

from functools import partial

import pytest
import torch

from tests.support import attention
from tests.support.ragged import Ragged, check_all, lengths

transformers = pytest.importorskip("transformers")

Case = partial(Ragged, tolerance=1e-6)  # Norms compute in float32, whatever the weights are.

SIZES = {"vocab_size": 30, "num_hidden_layers": 2, "num_attention_heads": 2}
WIDE = {"hidden_size": 16, "intermediate_size": 32, "num_key_value_heads": 1, **SIZES}


def build(config, **options):
    return transformers.AutoModelForCausalLM.from_config(config(), dtype=torch.float64, **options)


def checkpointed(config, use_reentrant):
    model = build(config)
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    return model


def on_flash():
    return attention.llama_on_flash().double()


def flattened(model, step, use_cache=False, **marks):
    rows = [{"input_ids": torch.randint(30, (size,))} for size in lengths()]
    batch = transformers.DataCollatorWithFlattening(**marks)(rows)
    del batch["labels"]  # The model would compute its loss in float32.
    return model(**batch, use_cache=use_cache).logits


llama = partial(transformers.LlamaConfig, attention_dropout=0.1, **WIDE)
gpt2 = partial(transformers.GPT2Config, n_embd=16, bos_token_id=0, eos_token_id=0, **SIZES)
mistral = partial(transformers.MistralConfig, sliding_window=3, **WIDE)
mixtral = partial(transformers.MixtralConfig, num_local_experts=3, **WIDE)
with_offsets = partial(flattened, return_flash_attn_kwargs=True, return_seq_idx=True)


@pytest.mark.slow
def test_documents_are_divided_only_if_they_do_not_see_each_other():
    cases = {
        "offsets": Case(partial(build, llama), with_offsets, "documents"),
        "a cache": Case(partial(build, llama), partial(flattened, use_cache=True)),
    }
    check_all(2, cases)


@pytest.mark.extra
def test_other_models_and_kinds_of_attention():
    cases = {
        "eager": partial(build, gpt2, attn_implementation="eager"),
        "flash": on_flash,
        "a window": partial(build, mistral),
        "experts": partial(build, mixtral, experts_implementation="eager"),
        "checkpoints": partial(checkpointed, llama, False),
        "reentrant checkpoints": partial(checkpointed, llama, True),
    }
    cases = {name: Case(each, flattened, "documents") for name, each in cases.items()}
    check_all(3, cases | {"flash with offsets": Case(on_flash, with_offsets, "documents")})
