"""Losses that are single operators. The others, such as `l1_loss` and `kl_div`, are composed."""

from typing import Any

import torch

from shoal.compat import fused_loss
from shoal.whole.split.rules.call import Cuts, Local, OpCall, by_name, require, rule_for
from shoal.whole.split.rules.pointwise import broadcasting

NONE, MEAN, SUM = range(3)  # The values of `reduction`.
_FUSED_ROWS = {"input": 0, "target": 0}


@rule_for("mse_loss smooth_l1_loss huber_loss soft_margin_loss")
@rule_for("binary_cross_entropy binary_cross_entropy_with_logits")
def elementwise(call: OpCall) -> Any:
    cuts, axis = broadcasting(call)
    losses = call.split(call.run(cuts, reduction=NONE), axis, call.kept_order())
    if call["reduction"] == NONE:
        return losses
    return losses.mean() if call["reduction"] == MEAN else losses.sum()


@rule_for("mse_loss_backward smooth_l1_loss_backward huber_loss_backward")
@rule_for("soft_margin_loss_backward binary_cross_entropy_backward")
def elementwise_backward(call: OpCall) -> Any:
    cuts, axis = broadcasting(call)
    require(call["self"].shape == call["target"].shape)
    if call["reduction"] != MEAN:
        return Local(call, cuts, axis)
    return call.split(call.run(cuts, reduction=SUM).div_(call["self"].numel()), axis)


def _nll_cuts(call: OpCall) -> tuple[Cuts, int, int]:
    """The cuts, and the split axis of the scores and of the targets, which lack the classes."""
    require(call["self"].ndim > 1 and call.lead_name != "weight")
    axis = call.lead.split_axis
    scores = axis if call.lead_name == "self" else axis + (axis > 0)
    require(scores != 1)
    targets = max(scores - 1, 0)
    losses = targets if call["reduction"] == NONE else None
    return by_name({"self": scores, "target": targets, "grad_output": losses}), scores, targets


@rule_for("nll_loss_forward nll_loss2d_forward")
def nll(call: OpCall) -> Any:
    """The mean divides by the weight of all replicas' targets that are not ignored."""
    cuts, _, axis = _nll_cuts(call)
    if call["reduction"] == NONE:
        losses, weight = call.run(cuts)
        return call.split(losses, axis), torch.zeros_like(weight)
    loss, weight = call.run(cuts, reduction=SUM)
    dtype = loss.dtype
    if dtype.itemsize < 4:  # The sum may overflow where the mean would not.
        loss, weight = call.run(cuts, reduction=NONE)[0].float().sum(), weight.float()
    loss, weight = call.total(torch.stack([loss, weight]))
    loss = loss / weight if call["reduction"] == MEAN else loss
    return loss.to(dtype, copy=True), weight.to(dtype, copy=True)


@rule_for("nll_loss_backward nll_loss2d_backward")
def nll_backward(call: OpCall) -> Any:
    cuts, axis, _ = _nll_cuts(call)
    return Local(call, cuts, axis)


def _own_utterances(call: OpCall) -> tuple[dict[str, Any], int, int]:
    """CTC's arguments for this replica's rows; and the states of their paths, and of all rows'."""
    call.follow(scores := call["log_probs"])
    require(scores.ndim == 3 and scores.split_axis == 1 and min(call.sizes) > 0)
    frames, labels = (
        each if isinstance(each, list) else call.part(each, None).flatten().tolist()
        for each in (call["input_lengths"], call["target_lengths"])
    )
    targets, start = call.part(call["targets"], None), sum(call.sizes[: call.communicator.rank])
    stop = start + call.own_length
    # Whatever torch refuses must be refused on every replica.
    require(len(frames) == len(labels) == scores.shape[1] and min(frames + labels) >= 0)
    require(max(frames) <= len(scores))
    if targets.ndim == 1:  # All rows' labels, end to end.
        require(len(targets) == sum(labels))
        targets = targets[sum(labels[:start]) : sum(labels[:stop])]
    else:
        require(
            targets.ndim == 2 and len(targets) == len(labels) and max(labels) <= targets.shape[1]
        )
        targets = targets[start:stop]
    own = call.given | {"log_probs": call.part(scores, 1), "targets": targets}
    own |= {"input_lengths": frames[start:stop], "target_lengths": labels[start:stop]}
    return own, 2 * max(labels[start:stop]) + 1, 2 * max(labels) + 1


@rule_for("_ctc_loss")
def ctc(call: OpCall) -> Any:
    """Its second result, for the backward, has room for the longest row's states."""
    own, states, most_states = _own_utterances(call)
    losses, paths = call.op.overloadpacket.default(**own)
    return call.split((losses, torch.constant_pad_nd(paths, (0, most_states - states))), 0)


@rule_for("_ctc_loss_backward")
def ctc_backward(call: OpCall) -> Any:
    own, states, _ = _own_utterances(call)
    own |= {name: call.part(call[name], 0) for name in ("grad", "neg_log_likelihood")}
    own["log_alpha"] = call.part(call["log_alpha"], 0)[..., :states].contiguous()
    return call.split(call.op.overloadpacket.default(**own), 1)


@rule_for(fused_loss.UNREDUCED)
def fused_losses(call: OpCall) -> Any:
    """`linear_cross_entropy` in chunks, with a loss for each row."""
    require(call.lead_name in _FUSED_ROWS and call.lead.split_axis == 0)
    return Local(call, by_name(_FUSED_ROWS), 0)


@rule_for(fused_loss.REDUCED)
def fused_total(call: OpCall) -> Any:
    """It also gives the gradients of the input, the weight and the bias, or else empty tensors."""
    require(call.lead_name in _FUSED_ROWS and call.lead.split_axis == 0)
    changes, scale = {}, None
    if call["reduction"] == "mean":
        # The classes' weights take the division, since a sum may overflow where a mean would not.
        hidden, target, weight = call["input"], call["target"], call["weight"]
        dtype = torch.promote_types(hidden.dtype, torch.float32)
        ones = torch.ones(len(call["linear_weight"]), dtype=dtype, device=hidden.device)
        weight = ones if weight is None else ones * call.part(weight, None)
        is_counted = target != call["ignore_index"]
        count = (weight[target * is_counted] * is_counted).sum()
        changes = {"reduction": "sum", "weight": weight / count}
        scale = count / count  # The mean of nothing is NaN.
    results = call.run(by_name(_FUSED_ROWS), **changes)
    loss, of_input, *of_weights = (x if scale is None else x.mul_(scale) for x in results)
    of_input = call.split(of_input, 0) if of_input.numel() else of_input
    return call.total(loss), of_input, *(call.total(x) if x.numel() else x for x in of_weights)
