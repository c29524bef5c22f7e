"""What the trainers share: distributing a model, unless that was done, and resuming it sharded."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer

from shoal.base.errors import warn_on_chief
from shoal.base.nests import map_tensors
from shoal.compat.sharding import is_shard, laid_out_like
from shoal.sharding.blocks import Shard
from shoal.sharding.weights import require_values
from shoal.state.optimizers import parameters_of
from shoal.step.prepared import PreparedModel
from shoal.strategies.strategy import Strategy


def is_sharded(model: nn.Module) -> bool:
    return any(map(is_shard, model.parameters()))


def moves_whole(strategy: Strategy, model: nn.Module, shard: Shard) -> bool:
    """Whether the trainer may move `model` to the device. Raises if it has no weights to move.

    One that is to be sharded may not fit there, and sharding moves it block by block.
    """
    require_values(model)
    will_shard = shard is not False and PreparedModel.of(model) is None
    return strategy.num_replicas == 1 or not (will_shard or is_sharded(model))


def distribute_once(
    strategy: Strategy, model: nn.Module, shard: Shard, batch_dim: int | None = None
) -> None:
    """`strategy.distribute`, unless that was done. Raises for a model from `prepare`."""
    records = filter(None, map(PreparedModel.of, model.modules()))
    if not all(record.is_whole_batch for record in records):
        raise ValueError(
            "This model came from `strategy.prepare`, which is for loops in which each replica "
            "has its own rows. Give `Trainer` the plain model and the plain data."
        )
    if PreparedModel.of(model) is None:
        strategy.distribute(model, batch_dim=batch_dim, shard=shard)
    elif shard is not False and strategy.num_replicas > 1 and not is_sharded(model):
        warn_on_chief(
            "This model is already distributed without `shard`, so each replica keeps all of it. "
            "Pass `shard` where the model is first distributed, or give `Trainer` a deep copy.",
            strategy.replica_id,
        )


def load_optimizer_state(optimizer: Optimizer, state: Mapping[str, Any]) -> None:
    optimizer.load_state_dict(own_optimizer_state(optimizer, state))


def own_optimizer_state(optimizer: Optimizer, state: Mapping[str, Any]) -> dict[str, Any]:
    """A trainer's checkpoint is whole. Of a sharded model's, each replica keeps its rows."""
    parameters = list(parameters_of(optimizer))
    state = dict(state)
    if any(map(is_shard, parameters)):
        keys = [key for group in state["param_groups"] for key in group["params"]]
        owners = dict(zip(keys, parameters, strict=False))  # Torch reports unequal lengths.
        state["state"] = {
            key: map_tensors(partial(laid_out_like, owners.get(key)), entry)
            for key, entry in state["state"].items()
        }
    return state
