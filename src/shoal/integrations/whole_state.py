"""Trainers' checkpoints hold whole tensors. A sharded model keeps only its rows of them."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch.optim import Optimizer

from shoal.base.nests import map_tensors
from shoal.compat.sharding import is_shard, laid_out_like
from shoal.state.optimizers import parameters_of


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
