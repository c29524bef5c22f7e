"""Finding that replicas have drifted apart, and making them equal. Every replica calls these."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shoal.algorithms.replica import Replica
from shoal.base.errors import MismatchError
from shoal.compat.sharding import is_sharded
from shoal.groups.calls import named
from shoal.groups.messages import all_gather_json, broadcast_value
from shoal.groups.packing import PACK_BYTES
from shoal.state.optimizers import parameters_of
from shoal.step.comparing import differing_tensors
from shoal.step.prepared import PreparedModel
from shoal.tensors.buckets import bucketed
from shoal.tensors.devices import in_float64
from shoal.tensors.digests import digest

_COPYING = named("copying the chief's model")


def copy_from_chief(replica: Replica, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
    """Weights, buffers and optimizer state."""
    group, tensors = replica.group, [*model.parameters(), *model.buffers()]
    tensors = [tensor for tensor in tensors if not (tensor.is_meta or is_sharded(tensor))]
    _broadcast(replica, [tensor.detach() for tensor in tensors if not tensor.is_sparse])
    for tensor in tensors:
        if tensor.is_sparse:
            group.broadcast(tensor)
    for optimizer in optimizers:
        parameters = parameters_of(optimizer)
        states = [optimizer.state.get(parameter, {}) for parameter in parameters]
        if len(set(all_gather_json(group, _COPYING, digest(states)))) > 1:
            states = broadcast_value(group, _COPYING, states, 0, replica.device)
            optimizer.state.clear()
            optimizer.state.update({p: s for p, s in zip(parameters, states, strict=True) if s})
        if optimizer.state and replica.device.type != "cpu":
            optimizer.load_state_dict(optimizer.state_dict())  # This moves it to the device.


def _broadcast(replica: Replica, tensors: list[Tensor]) -> None:
    """On NCCL, a model that is still on the CPU passes through the GPUs, a part at a time."""
    if not replica.group.on_nccl:
        return replica.broadcast(tensors)
    for part in bucketed(tensors, PACK_BYTES, nbytes=lambda tensor: tensor.nbytes):
        on_gpu = [tensor.to(replica.device) for tensor in part]
        replica.broadcast(on_gpu)
        for tensor, received in zip(part, on_gpu, strict=True):
            if received is not tensor and replica.group.rank != 0:
                tensor.copy_(received)


@torch.no_grad()
def average_model(replica: Replica, model: nn.Module, weights: bool = True) -> None:
    """Weights and buffers. Integer buffers, which are counts, get their rounded mean."""
    tensors = [*(model.parameters() if weights else ()), *model.buffers()]
    tensors = [tensor for tensor in tensors if not is_sharded(tensor)]
    if not tensors:
        return replica.barrier()
    fractional: list[Tensor] = [
        t.detach() if t.is_floating_point() or t.is_complex() else in_float64(t) for t in tensors
    ]
    if replica.survivors.max_lost:
        replica.survivors.average(fractional)
    else:
        replica.average(fractional, "synchronize()")
    for tensor, mean in zip(tensors, fractional, strict=True):
        if tensor.dtype != mean.dtype:
            tensor.copy_(mean.round().to(tensor.dtype))
    if weights and (record := PreparedModel.of(model)):
        record.notify("after_replacing_weights")


def require_equal_weights(replica: Replica, model: nn.Module) -> None:
    """Raise `MismatchError`, naming the parameters that are not the same on every replica."""
    weights = {name: p for name, p in model.named_parameters() if not is_sharded(p)}
    drifted: dict[str, list[str]] = {}  # By the camps into which each splits the replicas.
    for name, camps, _ in differing_tensors(replica.group, named("check_replicas()"), weights):
        drifted.setdefault(camps, []).append(f"`{name}`")
    lines = [f"  between {camps}: {', '.join(names)}" for camps, names in drifted.items()]
    advice = (
        "Change weights in the same way on every replica. Under an algorithm that lets them "
        "drift, call `strategy.synchronize(model)` first."
    )
    if drifted:
        raise MismatchError("\n".join(["Replicas have drifted apart:", *lines, advice]))
