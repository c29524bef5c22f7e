"""Trainers' checkpoints hold whole tensors. These convert, whether a model is sharded or not."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from shoal.base.compat_sharding import is_shard, laid_out_like
from shoal.base.nests import map_tensors
from shoal.base.optimizers import parameters_of


def full_optimizer_state(optimizer: Optimizer, is_chief: bool) -> dict[str, Any]:
    """One process's `optimizer.state_dict()`, on the CPU, for the chief. The others get `{}`.

    Every replica calls this. Shards are gathered one tensor at a time.
    """

    def collect(tensor: Any) -> Tensor | None:
        whole = tensor.full_tensor() if is_shard(tensor) else tensor
        return whole.cpu() if is_chief else None

    state: dict[str, Any] = map_tensors(collect, optimizer.state_dict())
    return state if is_chief else {}


def load_optimizer_state(optimizer: Optimizer, state: Mapping[str, Any]) -> None:
    """`optimizer.load_state_dict`. Every replica passes the whole state, and keeps its own rows."""
    parameters = list(parameters_of(optimizer))
    state = dict(state)
    if any(map(is_shard, parameters)):
        keys = [key for group in state["param_groups"] for key in group["params"]]
        owners = dict(zip(keys, parameters, strict=False))  # Torch reports unequal lengths.
        state["state"] = {
            key: map_tensors(partial(laid_out_like, owners.get(key)), entry)
            for key, entry in state["state"].items()
        }
    optimizer.load_state_dict(state)
