"""Trainers' checkpoints hold whole tensors. These convert, whether a model is sharded or not."""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor
from torch.optim import Optimizer

from shoal.base.nests import map_tensors
from shoal.base.optimizers import parameters_of


def full_optimizer_state(optimizer: Optimizer, is_chief: bool) -> dict[str, Any]:
    """One process's `optimizer.state_dict()`, on the CPU, for the chief. The others get `{}`.

    Every replica calls this. Shards are gathered one tensor at a time.
    """

    def collect(tensor: Tensor) -> Tensor | None:
        whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        return whole.cpu() if is_chief else None

    state: dict[str, Any] = map_tensors(collect, optimizer.state_dict())
    return state if is_chief else {}


def load_optimizer_state(optimizer: Optimizer, state: Mapping[str, Any]) -> None:
    """`optimizer.load_state_dict`. Every replica passes the whole state, and keeps its own rows."""
    parameters = list(parameters_of(optimizer))
    state = dict(state)
    if any(isinstance(parameter, DTensor) for parameter in parameters):
        keys = [key for group in state["param_groups"] for key in group["params"]]
        owners = dict(zip(keys, parameters, strict=False))  # Torch reports unequal lengths.
        state["state"] = {
            key: map_tensors(partial(_laid_out_like, owners.get(key)), entry)
            for key, entry in state["state"].items()
        }
    optimizer.load_state_dict(state)


def laid_out_for(model: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
    """A whole state dict, cut down to what this replica's `model.load_state_dict` takes."""
    current = dict(model.named_parameters(remove_duplicate=False)) | model.state_dict()
    own = copy.copy(state)  # With its `_metadata`, which has the layers' versions.
    for name, whole in state.items():
        own[name] = _laid_out_like(current.get(name), whole)
    return own


def _laid_out_like(parameter: Any, whole: Tensor) -> Tensor:
    """What this replica keeps of a parameter's value or state. It involves no other replica."""
    if not isinstance(parameter, DTensor) or whole.ndim == 0:  # A step count stays plain.
        return whole
    # State of another shape has no rows to go with the parameter's.
    placements = parameter.placements if whole.shape == parameter.shape else [Replicate()]
    part = distribute_tensor(whole.detach(), parameter.device_mesh, placements, src_data_rank=None)
    return part.clone()  # A view would keep the whole tensor alive.
