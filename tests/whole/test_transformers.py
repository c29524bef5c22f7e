"""Architectures from Hugging Face's Transformers, with tiny configurations."""

import pytest
import torch

from tests.support.experts import allow_float64
from tests.support.searches import random_searches
from tests.support.texts import architecture
from tests.support.whole import ROWS, Case, check_all, seed

WORDS, LENGTH = 400, 9  # Enough for the logits to stay split.
LAYERS = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
TEXT = LAYERS | {"vocab_size": WORDS}
DECODER = TEXT | {"num_key_value_heads": 1}
EXPERTS = DECODER | {"output_router_logits": True, "experts_implementation": "eager"}
PICTURE = LAYERS | {"image_size": 8, "patch_size": 4}
SEQ2SEQ = {"vocab_size": WORDS, "d_model": 16, "decoder_start_token_id": 1, "pad_token_id": 0} | {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 24}.items()
}


def text():
    tokens = torch.randint(3, WORDS, (ROWS, LENGTH))
    kept = torch.arange(LENGTH) < torch.randint(3, LENGTH + 1, (ROWS, 1))
    labels = tokens.masked_fill(~kept, -100)
    return {"input_ids": tokens, "attention_mask": kept.long(), "labels": labels}


def labelled_text():
    return text() | {"labels": torch.randint(2, (ROWS,))}


def pictures(size=8):
    return {"pixel_values": torch.randn(ROWS, 3, size, size), "labels": torch.randint(2, (ROWS,))}


def captioned_pictures():
    inputs = text() | pictures() | {"return_loss": True}
    return {name: value for name, value in inputs.items() if name != "labels"}


def speech():
    return {"input_features": torch.randn(ROWS, 8, 20), "labels": text()["labels"]}


def waves():
    return {"input_values": torch.randn(ROWS, 200), "labels": torch.randint(1, 20, (ROWS, 4))}


def case(inputs, name, share=1.1, tolerance=1e-9, **settings):
    build = architecture(name, **settings)
    return Case(build, lambda model, _: model(**inputs()).loss, share, tolerance, steps=3)


def with_grouped_experts(case):
    return case._replace(build=lambda: (allow_float64(), case.build())[1])


IN_FLOAT32 = 1e-5  # These compute their norms, routing or loss in float32, whatever their weights.
MODELS = {
    "GPT-2": case(
        text, "GPT2LMHeadModel", 1.1, IN_FLOAT32, vocab_size=WORDS, n_embd=16, n_layer=2, n_head=2
    ),
    "Llama": case(text, "LlamaForCausalLM", 1.1, IN_FLOAT32, **DECODER),
    "Gemma": case(text, "Gemma2ForCausalLM", 1.1, IN_FLOAT32, head_dim=8, **DECODER),
    "Mamba": case(text, "MambaForCausalLM", 1.1, IN_FLOAT32, state_size=4, **TEXT),
    "Mixtral": case(text, "MixtralForCausalLM", 1.3, IN_FLOAT32, num_local_experts=4, **EXPERTS),
    "OLMoE": with_grouped_experts(
        case(text, "OlmoeForCausalLM", 1.1, IN_FLOAT32, num_experts=12, **TEXT)
    ),
    "BERT": case(text, "BertForMaskedLM", **TEXT),
    "RoBERTa": case(labelled_text, "RobertaForSequenceClassification", **TEXT),
    "T5": case(
        text,
        "T5ForConditionalGeneration",
        tolerance=IN_FLOAT32,
        **{"vocab_size": WORDS, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2},
        **{"num_heads": 2, "decoder_start_token_id": 0},
    ),
    "BART": case(text, "BartForConditionalGeneration", **SEQ2SEQ),
    "ViT": case(pictures, "ViTForImageClassification", **PICTURE),
    "ResNet": case(
        lambda: pictures(32),
        "ResNetForImageClassification",
        **{"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
    ),
    "Whisper": case(
        speech,
        "WhisperForConditionalGeneration",
        num_mel_bins=8,
        max_source_positions=10,
        **SEQ2SEQ,
    ),
    "Wav2Vec2": case(
        waves,
        "Wav2Vec2ForCTC",
        tolerance=IN_FLOAT32,
        **{"conv_dim": [8, 8], "conv_stride": [4, 2], "conv_kernel": [6, 3], "vocab_size": 20},
        **{"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2},
        **{"ctc_loss_reduction": "mean", "mask_time_length": 2},
        **LAYERS,
    ),
    "CLIP": case(
        captioned_pictures,
        "CLIPModel",
        **{"text_config": TEXT | {"eos_token_id": 2}, "vision_config": PICTURE},
        projection_dim=8,
    ),
}


def generated(model, rows, **options):
    seed(2)
    prompts = {name: value[:rows].flip(1) for name, value in text().items() if name != "labels"}
    return model.eval().generate(**prompts, max_new_tokens=5, pad_token_id=0, **options)


def check_generation(strategy):
    for name in ("GPT-2", "Llama", "T5"):
        models = [(seed(0), MODELS[name].build())[1] for _ in range(2)]
        strategy.distribute(models[1])
        for rows, options in (ROWS, {}), (4, {"do_sample": True}), (1, {"num_beams": 4}):
            expected, result = (generated(model, rows, **options) for model in models)
            assert torch.equal(result, expected), (name, options)
        if strategy.is_chief:
            with strategy.alone():
                assert torch.equal(generated(models[1], 4), generated(models[0], 4))
    assert random_searches(strategy, "LlamaForCausalLM", rows=4, count=5)


@pytest.mark.slow
def test_they_train_and_generate_as_in_one_process_with_their_work_divided():
    """In one job, since each process takes seconds to import the library."""
    check_all(2, MODELS, afterwards=check_generation)
