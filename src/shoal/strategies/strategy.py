"""What every strategy can do."""

import builtins
import itertools
import math
import numbers
from abc import ABC
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, overload

import torch
from torch import Tensor, nn

from shoal.algorithms.algorithm import Algorithm, Replica
from shoal.algorithms.synchronous import SynchronousSGD
from shoal.base.compat import eager
from shoal.data import randomness
from shoal.data.dataset import Consumers, DistributedDataset, source_for
from shoal.data.own import InputContext, OwnSource
from shoal.data.shares import Shares
from shoal.data.source import Readers, Source
from shoal.groups.group import Group, Op, named
from shoal.groups.messages import all_equal, broadcast_value, exchange_json
from shoal.strategies import preparing
from shoal.values import reductions

T = TypeVar("T")
Model = TypeVar("Model", bound=nn.Module)


class Strategy(ABC):  # noqa: B024
    """Says where the replicas of a job live, and lets them work together.

    Unless a method says otherwise, every replica calls it, in the same order. If they do not, all
    raise `MismatchError`. If one is gone the rest raise `ReplicaLostError`; if late, `StallError`.
    """

    def __init__(self, group: Group, device: torch.device) -> None:
        self._replica = Replica(group, device)
        self._datasets = itertools.count()
        state = randomness.get_state([device])
        state = broadcast_value(group, named("creating the strategy"), state, 0, device)
        if group.rank != 0:
            randomness.set_state(state, [device])

    def __repr__(self) -> str:
        who = f"replica {self.replica_id} of {self.num_replicas}"
        return f"<{type(self).__name__}: {who} on {self.device}, {self._replica.group.transport}>"

    # ---- Who am I ----

    @property
    def num_replicas(self) -> int:
        return self._replica.group.size

    @property
    def replica_id(self) -> int:
        return self._replica.group.rank

    @property
    def is_chief(self) -> bool:
        """True on replica 0, which is the one to log and save."""
        return self.replica_id == 0

    @property
    def device(self) -> torch.device:
        return self._replica.device

    def print(self, *values: object, **options: Any) -> None:
        """`print`, on the chief only. It involves no other replica."""
        if self.is_chief:
            builtins.print(*values, **options)

    # ---- Training ----

    @overload
    def prepare(self, model: Model, *, algorithm: Algorithm | None = None) -> Model: ...

    @overload
    def prepare(
        self, model: Model, *optimizers: Any, algorithm: Algorithm | None = None
    ) -> tuple[Model, *tuple[Any, ...]]: ...

    def prepare(self, model: Any, *optimizers: Any, algorithm: Algorithm | None = None) -> Any:
        """Move `model` to this replica's device, give it the chief's weights, and keep it in step.

        Returns `(model, *optimizers)`, or the model alone if there is no optimizer. They are the
        objects that were passed in, with hooks added; a copy or pickle of them has none.
        `algorithm` is `SynchronousSGD()` unless given.
        """
        algorithm = SynchronousSGD() if algorithm is None else algorithm
        preparing.check_arguments(model, optimizers, algorithm)
        preparing.prepare(self._replica, model, optimizers, algorithm)
        return (model, *optimizers) if optimizers else model

    def distribute_dataset(self, loader: Iterable[Any]) -> DistributedDataset:
        """Split each of `loader`'s batches among the replicas, with nothing padded or repeated.

        `loader` is a `DataLoader`, the same on every replica, whose `batch_size` is the global
        batch; or a list of batches. Shares are consecutive and differ by at most one row.
        """
        return self._dataset(source_for(loader, self._readers()))

    def distribute_datasets_from_function(
        self, fn: Callable[[InputContext], Iterable[Any]]
    ) -> DistributedDataset:
        """Let each worker build its own batches with `fn(context)`. Nothing is split again.

        A replica that runs out gets empty batches until all have.
        """
        if not callable(fn):
            raise TypeError(
                f"Expected a function that builds a worker's batches, not a {type(fn).__name__}: "
                "`strategy.distribute_datasets_from_function(lambda context: loader)`."
            )
        return self._dataset(OwnSource(fn, self._readers(), self._replica.group))

    @eager
    def weigh(self, count: float | Tensor) -> float:
        """Say that this replica's next loss is a mean over `count` things, such as tokens.

        Call it before each such `backward`. Returns the total over replicas, as a Python number.
        With 0 a replica sits the batch out, but still calls `backward` and `step`.
        """
        number: Any = count.item() if isinstance(count, Tensor) and count.numel() == 1 else count
        if not isinstance(number, numbers.Real):
            raise TypeError(f"`weigh` takes one number, such as `mask.sum()`, not {count!r}.")
        if not 0 <= float(number) < math.inf:
            raise ValueError(f"`weigh` takes a finite count that is 0 or more, not {number}.")
        number = int(number) if isinstance(number, numbers.Integral) else float(number)
        parts: list[float] = exchange_json(self._replica.group, named("weigh()"), number)
        self._replica.ledger.weighed(Shares(tuple(parts)))
        return sum(parts)

    @eager
    def mean(self, value: T) -> T:
        """Turn a mean over this replica's share, such as the loss, into the whole batch's mean.

        It weighs replicas as `backward` does. The result is detached, and the same on all.
        """
        replica = self._replica
        mean: T = reductions.weighted_mean(replica.group, value, replica.ledger.for_mean().parts)
        return mean

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Postpone the exchange of gradients while they accumulate. The result is the same."""
        replica = self._replica
        replica.postponing += 1
        try:
            yield
        finally:
            replica.postponing -= 1

    # ---- Combining values ----

    @eager
    def reduce(self, op: str, value: Any, axis: int | None = None) -> Any:
        """Combine the replicas' values by "sum", "mean" or "only_first_replica".

        With `axis` it also reduces along that axis, on which parts may be uneven or empty; a mean
        then goes by the number of elements. Values are tensors, numbers and containers of those.
        """
        return reductions.reduce(self._replica.group, op, value, axis)

    @eager
    def gather(self, value: Any, axis: int = 0) -> Any:
        """Join the replicas' tensors along `axis`, in order. Parts may be uneven or empty."""
        return reductions.gather(self._replica.group, value, axis)

    # ---- A replica's collectives ----

    def all_reduce(self, tensor: Tensor, op: Op = "sum") -> Tensor:
        """Replace `tensor` by its "sum", "mean", "min" or "max" over replicas, and return it."""
        if torch.compiler.is_dynamo_compiling():
            return _all_reduce_eagerly(self, tensor, op)
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"`all_reduce` works in place on a tensor, not on a {type(tensor).__name__}. "
                "For numbers and containers use `strategy.reduce('sum', value)`."
            )
        self._replica.group.all_reduce(tensor, op)
        return tensor

    @eager
    def broadcast(self, value: T, root: int = 0) -> T:
        """Return replica `root`'s value: tensors, JSON scalars, bytes, or containers of those."""
        if not isinstance(root, int) or not 0 <= root < self.num_replicas:
            raise ValueError(f"`root` must be from 0 to {self.num_replicas - 1}, not {root!r}.")
        call = named(f"broadcast(root={root})")
        result: T = broadcast_value(self._replica.group, call, value, root, self.device)
        return result

    @eager
    def barrier(self) -> None:
        """Wait until every replica has arrived."""
        self._replica.group.barrier()

    @eager
    def any(self, flag: object) -> bool:
        """Whether `flag` is true on any replica. This is how to stop a loop together."""
        return b"1" in self._replica.group.meet(named("any()"), b"1" if flag else b"0")

    @eager
    def consensus(self, value: object) -> bool:
        """Whether all replicas hold the same value. It takes what `broadcast` does."""
        return all_equal(self._replica.group, named("consensus()"), value)

    def _readers(self) -> Readers:
        return Readers(range(self.replica_id, self.replica_id + 1), self.num_replicas)

    def _dataset(self, source: Source) -> DistributedDataset:
        replica = self._replica
        consumers = Consumers(replica.group, [replica.ledger], [replica.device], lambda b: b[0])
        return DistributedDataset(source, consumers, next(self._datasets))


_all_reduce_eagerly = eager(Strategy.all_reduce)  # A wrapper would add a third to a small call.
