"""Stand-ins, on the CPU, for flash-attn's functions and for operators that only CUDA has."""

import os
from itertools import pairwise

import torch
import torch.nn.functional as F

ROWS_SEEN = []  # By each call of flash-attn's functions.


def _attend(*qkv, rate):
    query, key, value = (each.transpose(-3, -2) for each in qkv)
    result = F.scaled_dot_product_attention(query, key, value, None, rate, is_causal=True)
    return result.transpose(-3, -2).contiguous()


def flash(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False):
    ROWS_SEEN.append(len(q))
    return _attend(q, k, v, rate=dropout_p)


def flash_varlen(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q=None,
    max_seqlen_k=None,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
):
    ROWS_SEEN.append(len(cu_seqlens_q) - 1)
    spans = pairwise(cu_seqlens_q.tolist())
    return torch.cat([_attend(q[a:b], k[a:b], v[a:b], rate=dropout_p) for a, b in spans])


def llama_on_flash(**settings):
    """It runs Transformers' own code for `flash_attention_2`, down to the two functions above."""
    import transformers
    from transformers import modeling_flash_attention_utils as utils

    functions = flash, flash_varlen, None, utils._pad_input, utils._unpad_input
    utils._lazy_imports = lambda *_, **__: functions
    utils.lazy_import_flash_attention("flash_attention_2")
    config = transformers.LlamaConfig(
        **{"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "use_cache": False},
        **{"num_hidden_layers": 2, "num_attention_heads": 2, **settings},
    )
    model = transformers.LlamaForCausalLM(config)
    model.config._attn_implementation_internal = "flash_attention_2"
    return model


def _weights(query, key, bias):
    return (query @ key.mT / 2 + (0 if bias is None else bias)).softmax(-1)


def _forward(query, key, value, bias):
    result = (_weights(query, key, bias) @ value).transpose(1, 2).contiguous().transpose(1, 2)
    return result, query.new_zeros(query.shape[:3])


def _backward(grad, query, key, value, bias):
    weights, slopes = _weights(query, key, bias), grad @ value.mT
    slopes = weights * (slopes - (slopes * weights).sum(-1, keepdim=True))
    return slopes @ key / 2, slopes.mT @ query / 2, weights.mT @ grad


def _rms_norm_backward(grad, x, shape, scale, weight, wanted):
    unit, scaled = x * scale, grad * weight
    first = scale * (scaled - unit * (scaled * unit).mean(-1, keepdim=True))
    return first, (grad * unit).flatten(0, -2).sum(0)


class RmsNorm(torch.autograd.Function):
    """What autograd does for `rms_norm` on a GPU."""

    @staticmethod
    def forward(ctx, x, weight):
        result, scale = torch.ops.aten._fused_rms_norm(x, weight.shape, weight, None)
        ctx.save_for_backward(x, scale, weight)
        return result

    @staticmethod
    def backward(ctx, grad):
        x, scale, weight = ctx.saved_tensors
        backward = torch.ops.aten._fused_rms_norm_backward
        return backward(grad, x, weight.shape, scale, weight, [True, True])


def cudas_operators_on_the_cpu():
    """They last as long as the library that this returns."""

    def seeds():  # Without dropout, CUDA leaves whatever was in the memory.
        return torch.tensor(os.getpid()), torch.tensor(0)

    def spans(query):
        return None, None, query.shape[2], query.shape[2]

    kernels = {
        "flash_attention": lambda q, k, v, *_: (
            *_forward(q, k, v, None),
            *spans(q),
            *seeds(),
            q.new_empty(0),
        ),
        "efficient_attention": lambda q, k, v, b, *_: (*_forward(q, k, v, b), *seeds()),
        "cudnn_attention": lambda q, k, v, b, *_: (
            *_forward(q, k, v, b),
            *spans(q),
            *seeds(),
            None,
        ),
        "flash_attention_backward": lambda *given, **_: _backward(*given[:4], None),
        "efficient_attention_backward": lambda *given, **_: (*_backward(*given[:5]), None),
        "cudnn_attention_backward": lambda *given, **_: _backward(*given[:4], given[8]),
    }
    library = torch.library.Library("aten", "IMPL")
    for name, kernel in kernels.items():
        library.impl(f"_scaled_dot_product_{name}", kernel, "CPU")
    library.impl("_fused_rms_norm_backward", _rms_norm_backward, "CPU")
    return library
