"""Tasks on the architectures of Transformers, which compute their own losses. Weights are random.

Those with a size in their name have the published configuration, and few rows.
"""

from functools import partial

import torch
from torch.nn.utils.rnn import pad_sequence

from benchmarks.tasks import TASKS, Task, label, picture, task

_LAYERS = {"hidden_size": 192, "num_hidden_layers": 4, "num_attention_heads": 4}
_WIDE = {"intermediate_size": 768}
_GROUPED = {"num_key_value_heads": 2, "head_dim": 48}
_TOKENS = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos")}
_WORDS = _TOKENS | {"vocab_size": 8000}
_START = {"decoder_start_token_id": 0}
_TWO_SIDES = {"d_model": 192} | {
    f"{side}_{part}": size
    for side in ("encoder", "decoder")
    for part, size in {"layers": 2, "attention_heads": 4, "ffn_dim": 768}.items()
}


def _with_own_loss(kind, sizes):
    import transformers  # It takes seconds, which other tasks need not wait.

    transformers.logging.set_verbosity_error()
    model = getattr(transformers, kind)
    return {model(model.config_class(**sizes)): lambda model, **batch: model(**batch).loss}


def _sentence():
    return label(8000, int(min(10 + torch.empty(()).log_normal_(3.4, 0.5), 128)))


def _padded(sentences, side="right"):
    tokens = pad_sequence(sentences, batch_first=True, padding_side=side)
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long()}


def _beginnings(sentences, side):
    return _padded([sentence[: len(sentence) // 4] for sentence in sentences], side)


def _labels(sentences):
    return {"labels": pad_sequence(sentences, batch_first=True, padding_value=-100)}


def _image_classifier(kind, sizes, rows, side):
    losses = _with_own_loss(kind, sizes)
    return Task(losses, rows, lambda: {"pixel_values": picture(side), "labels": label(10)})


def _text_classifier(kind, sizes, rows):
    def collate(rows):
        return _padded(rows) | {"labels": torch.stack([row[0] % 2 for row in rows])}

    return Task(_with_own_loss(kind, sizes), rows, _sentence, collate)


def _decoder(kind, sizes, rows=8):
    def collate(rows):
        return _padded(rows) | _labels(rows)

    prompt = partial(_beginnings, side="left")
    return Task(_with_own_loss(kind, sizes), rows, _sentence, collate, prompt)


def _summariser(kind, sizes, rows=16):
    def collate(rows):
        return _padded(rows) | _labels([row[::2] for row in rows])

    prompt = partial(_beginnings, side="right")
    return Task(_with_own_loss(kind, sizes | _START), rows, _sentence, collate, prompt)


@task
def whisper():
    def utterance():
        return {"input_features": torch.randn(80, 300), "labels": label(4000, 24)}

    def prompt(rows):
        return {"input_features": torch.stack([row["input_features"] for row in rows])}

    sizes = _TWO_SIDES | _TOKENS | _START | {"vocab_size": 4000, "max_source_positions": 150}
    losses = _with_own_loss("WhisperForConditionalGeneration", sizes)
    return Task(losses, 8, utterance, prompt=prompt)


_TEXT = _LAYERS | _WIDE | _WORDS
_VIT = _LAYERS | _WIDE | {"image_size": 64, "patch_size": 8, "num_labels": 10}
_OPT = _LAYERS | _WORDS | {"ffn_dim": 768}
_T5 = _WORDS | {"d_model": 192, "d_kv": 48, "d_ff": 768, "num_layers": 2, "num_heads": 4}
_MAMBA = _WORDS | {"hidden_size": 192, "num_hidden_layers": 4}

TASKS.update(
    vit=partial(_image_classifier, "ViTForImageClassification", _VIT, rows=16, side=64),
    bert=partial(_text_classifier, "BertForSequenceClassification", _TEXT, rows=16),
    gpt2=partial(_decoder, "GPT2LMHeadModel", _LAYERS | _WORDS),
    llama=partial(_decoder, "LlamaForCausalLM", _TEXT),
    qwen3=partial(_decoder, "Qwen3ForCausalLM", _TEXT | _GROUPED),
    gemma2=partial(_decoder, "Gemma2ForCausalLM", _TEXT | _GROUPED | {"sliding_window": 16}),
    mixtral=partial(_decoder, "MixtralForCausalLM", _TEXT | _GROUPED | {"num_local_experts": 4}),
    opt=partial(_decoder, "OPTForCausalLM", _OPT),
    neox=partial(_decoder, "GPTNeoXForCausalLM", _TEXT),
    mamba=partial(_decoder, "MambaForCausalLM", _MAMBA),
    t5=partial(_summariser, "T5ForConditionalGeneration", _T5),
    bart=partial(_summariser, "BartForConditionalGeneration", _TWO_SIDES | _WORDS),
    resnet_26m=partial(
        _image_classifier, "ResNetForImageClassification", {"num_labels": 1000}, rows=4, side=224
    ),
    t5_60m=partial(_summariser, "T5ForConditionalGeneration", {}, rows=4),
    bert_110m=partial(_text_classifier, "BertForSequenceClassification", {}, rows=4),
    gpt2_124m=partial(_decoder, "GPT2LMHeadModel", _TOKENS, rows=4),
)
