"""The layers of a network. A weight's gradient is summed over replicas."""

from typing import Any

from torch import Tensor

from shoal.whole.split.operand import Split
from shoal.whole.split.rules.call import Local, OpCall, by_name, require, rule_for
from shoal.whole.split.storage import Order, image_order, order_of

_WEIGHTS = ("weight", "bias", "running_mean", "running_var", "save_mean", "save_invstd")


def by_rows(call: OpCall, axis: int, order: Order = None, **changes: Any) -> Any:
    """Every tensor but the weights is cut along `axis`, in a layer or in its backward."""
    require(call.lead.split_axis == axis and call.lead_name not in _WEIGHTS)
    cuts = by_name({name: axis for name in call.given if name not in _WEIGHTS})
    if "output_mask" not in call.given or "weight" not in call.schema.arguments:
        return Local(call, cuts, axis, order, keep_strides=True, **changes)
    # Kernels may return gradients that were not asked for, and which do so can hang on shapes.
    results = zip(call.run(cuts, keep_strides=True, **changes), call["output_mask"], strict=True)
    first, *of_weights = (gradient if is_wanted else None for gradient, is_wanted in results)
    return call.split(first, axis, order), *map(call.total, of_weights)


@rule_for(
    """upsample_nearest1d upsample_linear1d avg_pool2d max_pool2d_with_indices _adaptive_avg_pool2d
    adaptive_max_pool2d upsample_nearest2d _upsample_nearest_exact2d upsample_bilinear2d
    upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa grid_sampler_2d avg_pool3d
    max_pool3d_with_indices _adaptive_avg_pool3d upsample_nearest3d upsample_trilinear3d
    grid_sampler_3d""",
    backward=True,
)
@rule_for("pixel_shuffle pixel_unshuffle im2col channel_shuffle")
def spatial(call: OpCall) -> Any:
    """With a batch first, then channels, and then as many axes as its name says, or else two."""
    require(call.lead.ndim == 2 + next((n for n in (1, 3) if f"{n}d" in call.schema.name), 2))
    shape = call["input_size"]
    changes = {"input_size": call.own_shape(shape, 0)} if shape else {}
    return by_rows(call, 0, image_order(call.tensors, any), **changes)


@rule_for("col2im")
def fold(call: OpCall) -> Any:
    require(call.lead.ndim == 3)
    return by_rows(call, 0)


@rule_for("_euclidean_dist")
def distances(call: OpCall) -> Any:
    """From each row of `x1` to each row of `x2`, in batches of one shape."""
    axis, last = call.lead.split_axis, call.lead.ndim - 1
    require(axis < last and call["x1"].shape[:-2] == call["x2"].shape[:-2])
    if axis < last - 1:
        return Local(call, lambda *_: axis, axis)
    return Local(call, by_name({call.lead_name: axis}), axis + (call.lead_name == "x2"))


@rule_for("native_layer_norm _fused_rms_norm", backward=True)
def layer_norm(call: OpCall) -> Any:
    require(call.lead.split_axis < call["input"].ndim - len(call["normalized_shape"]))
    return by_rows(call, call.lead.split_axis)


@rule_for("native_group_norm", backward=True)
def group_norm(call: OpCall) -> Any:
    return by_rows(call, 0, image_order(call.tensors, any), N=call.own_length)


@rule_for("embedding")
def embedding(call: OpCall) -> Any:
    return by_rows(call, call.lead.split_axis)


@rule_for("embedding_dense_backward")
def embedding_backward(call: OpCall) -> Any:
    require(call.lead.split_axis < call["indices"].ndim and not call["scale_grad_by_freq"])
    return call.total(call.run(lambda *_: call.lead.split_axis, keep_strides=True))


@rule_for("_scaled_dot_product_flash_attention_for_cpu", backward=True)
def attention(call: OpCall) -> Any:
    """The fused kernel for CPUs, and its backward. A mask may be shared by the batch."""
    require(call.lead.split_axis == 0 and call.lead.ndim > 2 and not call["dropout_p"])
    ndim = call["query"].ndim

    def cuts(name: str, tensor: Tensor) -> int | None:
        is_shared = name == "attn_mask" and (tensor.ndim < ndim or len(tensor) == 1)
        return None if is_shared else 0

    require(cuts(call.lead_name, call.lead) == 0)
    return Local(call, cuts, 0, order_of(call["query"]), keep_strides=True)


_BY_ROW = ("query", "key", "value", "attn_bias", "out", "logsumexp", "grad_out", "grad_out_")


@rule_for("_scaled_dot_product_flash_attention", backward=True)
@rule_for("_scaled_dot_product_efficient_attention", backward=True)
@rule_for("_scaled_dot_product_cudnn_attention", backward=True)
def gpu_attention(call: OpCall) -> Any:
    """CUDA's three kernels, and their backwards. Their seeds and offsets have no rows."""
    query, is_forward = call["query"], "out" not in call.given
    require(call.lead.split_axis == 0 and query.ndim == 4 and min(call.sizes) > 0)
    require(not (call["dropout_p"] or call["return_debug_mask"]))
    parts = {}
    for name in _BY_ROW:
        if (tensor := call[name]) is not None:
            if isinstance(tensor, Split):
                tensor.split_memory.lay_out()
            is_shared = name == "attn_bias" and len(tensor) == 1 and not tensor.requires_grad
            parts[name] = call.part(tensor, None if is_shared else 0)
    results = call.op(**call.given | parts)
    if not is_forward:
        return (*(call.split(each, 0) for each in results),)
    order = (0, 2, 1, 3) if "efficient" in call.schema.name else order_of(query)
    return call.split(results[0], 0, order), call.split(results[1], 0), *results[2:]
