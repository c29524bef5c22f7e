"""The work behind `strategy.weigh` and `strategy.mean`, on one replica."""

import math
import numbers
from typing import Any, cast

from torch import Tensor

from shoal.base.nests import map_tensors
from shoal.data.shares import Shares
from shoal.groups import reductions
from shoal.groups.group import named
from shoal.groups.messages import all_gather_json
from shoal.replicas.tensor_like import resolved
from shoal.training.replica import Replica


def weigh(replica: Replica, count: Any) -> float:
    number = count.item() if isinstance(count, Tensor) and count.numel() == 1 else count
    if not isinstance(number, numbers.Real):
        raise TypeError(f"`weigh` takes one number, such as `mask.sum()`, not {count!r}.")
    if not 0 <= float(number) < math.inf:
        raise ValueError(f"`weigh` takes a finite count that is 0 or more, not {number}.")
    number = int(number) if isinstance(number, numbers.Integral) else float(number)
    if replica.is_asynchronous:
        replica.loss_weights.on_weigh(Shares((number,) * replica.num_replicas, is_local=True))
        return cast(float, number)
    parts: list[float] = all_gather_json(replica.group, named("weigh()"), number)
    replica.loss_weights.on_weigh(Shares(tuple(parts)))
    return sum(parts)


def mean(replica: Replica, value: Any) -> Any:
    if replica.is_asynchronous:
        return map_tensors(Tensor.detach, resolved(value))
    return reductions.weighted_mean(
        replica.group, resolved(value), replica.loss_weights.for_mean().parts
    )
