"""The work behind `shard=`: refusing what cannot be sharded, before anything has changed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shoal import compat
from shoal.algorithms.algorithm import Algorithm
from shoal.algorithms.synchronous_sgd import SynchronousSGD
from shoal.base.errors import ShoalError
from shoal.compat.sharding import is_shard
from shoal.groups.group import Group
from shoal.sharding.blocks import find_blocks, lay_out, read_classes
from shoal.sharding.model import ShardedModel, require_unsharded
from shoal.sharding.weights import Loading, require_values
from shoal.step.prepared import PreparedModel
from shoal.whole.context import Context

Sharder = Callable[[PreparedModel], object]

OLDEST_TORCH = "2.13"


def plan(
    context: Context | None, model: nn.Module, algorithm: Algorithm, shard: Any
) -> Sharder | None:
    """What shards `model`, once replicas are equal. None if there is nothing to do.

    One replica is refused what several would be, so that a script that runs does so at any size.
    """
    require_unsharded(model)
    if shard is False or shard is None:
        if not any(map(is_shard, model.parameters())):
            return None
        shard = True  # It is a copy of a sharded model.
    classes = read_classes(shard)
    if context is None:
        raise ValueError(
            "`shard=` needs one replica in each process, and no parameter server. Start the script "
            "with `shoal run -n 4`, and use `shoal.auto_strategy()`."
        )
    _require_synchronous(algorithm)
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ValueError("A lazy layer has no weights to shard. Give it its sizes.")
    plain = compat.uncompiled_module(model)
    layout = lay_out(plain, find_blocks(plain, classes))
    if context.replica.num_replicas == 1:
        return None
    if torch.__version__ < OLDEST_TORCH:
        raise ShoalError(f"`shard=` needs torch {OLDEST_TORCH}, not {torch.__version__}.")
    return lambda record: ShardedModel(plain, layout, record, context)


def load(
    workers: Group, device: torch.device, model: nn.Module, weights: Any, sharder: Sharder | None
) -> Sharder | None:
    """Load `weights` now; or check them, and return a sharder that ends by loading its rows."""
    if weights is None:
        require_values(model)
        return sharder
    loading = Loading(workers, model, weights, device)
    if sharder is None:
        loading.finish()
        return None

    def shard_and_load(record: PreparedModel) -> None:
        sharder(record)
        loading.finish()

    return shard_and_load


def _require_synchronous(algorithm: Algorithm) -> None:
    if not isinstance(algorithm, SynchronousSGD):
        raise ValueError(
            f"Under {type(algorithm).__name__} each replica has weights of its own, so they cannot "
            "be sharded. Use `SynchronousSGD`, which is the default, or leave `shard=` out."
        )
    if algorithm.monitor is not None or algorithm.compression is not None:
        raise ValueError(
            "A `monitor` and `compression` work on whole gradients, which a sharded model never "
            "keeps. Leave them out, or leave `shard=` out."
        )
