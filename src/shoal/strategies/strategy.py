"""What every strategy can do."""

import builtins
import itertools
import logging
from abc import ABC
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar, cast, overload

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from shoal.algorithms.algorithm import Algorithm, Replica
from shoal.algorithms.equalising import average_model, require_equal_weights
from shoal.algorithms.synchronous import SynchronousSGD
from shoal.base.compat import eager
from shoal.base.errors import name_replicas
from shoal.cluster.deadline import choose_timeout
from shoal.data import randomness
from shoal.data.dataset import Consumers, DistributedDataset, source_for
from shoal.data.own import InputContext, OwnSource
from shoal.data.source import Readers, Source
from shoal.data.splitting import share_of
from shoal.groups import reductions
from shoal.groups.connect import alone
from shoal.groups.group import Group, Op, named
from shoal.groups.messages import all_equal, broadcast_value
from shoal.peers.store import PeerStore
from shoal.replicas.context import state
from shoal.replicas.distributed import (
    Mapped,
    Mirrored,
    PerReplica,
    Unanimous,
    local_results,
    regroup,
)
from shoal.replicas.tensor_like import resolved
from shoal.replicas.variables import Variable
from shoal.strategies import cross_replica, weighing
from shoal.strategies.cross_replica import require_outside_run
from shoal.strategies.devices import reduces_on_one_device
from shoal.strategies.local import LocalReplicas

log = logging.getLogger("shoal")

T = TypeVar("T")
Model = TypeVar("Model", bound=nn.Module)


class Strategy(ABC):  # noqa: B024
    """Says where the replicas of a job live, and lets them work together.

    Unless a method says otherwise, every replica calls it, in the same order. If they do not, all
    raise `MismatchError`. If one is gone the rest raise `ReplicaLostError`; if late, `StallError`.

    With one replica in the process, top-level code is that replica. With several, a replica's code
    is what is given to `run`, and top-level code speaks for them all, with `PerReplica` values.
    """

    cluster: Any = None  # The job's `ClusterSpec`, if it was described by one.
    task: tuple[str, int] | None = None  # This process's type and index in it.

    def __init__(
        self,
        devices: Sequence[torch.device],
        workers: Group | None = None,
        *,
        central: torch.device | None = None,
        concurrent: bool = False,
        cross_device_ops: str | None = None,
        timeout: float | None = None,
    ) -> None:
        workers = workers or alone(len(devices))
        on_one = reduces_on_one_device(devices, concurrent, cross_device_ops)
        self._local = LocalReplicas(
            self, devices, workers, central, concurrent, on_one, choose_timeout(timeout)
        )
        self._try_all_reduce = self._local.replicas[0].group.try_all_reduce
        self._datasets = itertools.count()
        call = named("creating the strategy")
        chiefs = broadcast_value(workers, call, randomness.get_state(devices), 0, devices[0])
        if workers.rank != 0:
            randomness.set_state(chiefs, devices)
        log.info("%r%s", self, f", task {self.task} of {self.cluster}" if self.cluster else "")

    def __repr__(self) -> str:
        who = f"{name_replicas(self._local.site.ids)} of {self.num_replicas}"
        where = ", ".join(map(str, self.devices))
        return f"<{type(self).__name__}: {who} on {where}, {self._replica.group.transport}>"

    # ---- Who am I ----

    @property
    def num_replicas(self) -> int:
        return self._local.site.size

    @property
    def replica_id(self) -> int:
        """The running replica's number; in cross-replica code, that of this process's first."""
        return self._replica.group.rank

    @property
    def is_chief(self) -> bool:
        """True on replica 0, which is the one to log and save."""
        return self.replica_id == 0

    @property
    def device(self) -> torch.device:
        return self._replica.device

    @property
    def devices(self) -> tuple[torch.device, ...]:
        """The devices of this process's replicas."""
        return tuple(self._local.site.devices)

    @property
    def device_indices(self) -> PerReplica:
        """Given to `run`, this is each replica's position in `devices`."""
        return PerReplica(range(self._local.count))

    @property
    def parameter_devices(self) -> tuple[Any, ...]:
        """Where variables live."""
        central = self._local.site.central_device
        return self.devices if central is None else (central,)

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

        Returns `(model, *optimizers)`, or the model alone if there is no optimizer. With one
        replica in the process they are the objects that were passed in, with hooks that copies and
        pickles leave out. With several they are proxies for the running replica's copy.
        `algorithm` is `SynchronousSGD()` unless given.
        """
        prepared = self._local.prepare(model, optimizers, self._choose_algorithm(algorithm))
        return tuple(prepared) if optimizers else prepared[0]

    def synchronize(self, model: nn.Module) -> None:
        """Average the weights and buffers of replicas that an algorithm has let drift apart."""
        self._local.on_copies(average_model, model)

    def check_replicas(self, model: nn.Module) -> None:
        """Compare checksums, and raise `MismatchError` naming each parameter that differs."""
        self._local.on_copies(require_equal_weights, model)

    @property
    def store(self) -> PeerStore:
        """The peer store. It starts serving at the first `save`."""
        return self._local.store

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
        if isinstance(fn, Iterator):
            raise ValueError(
                "One iterator cannot feed every worker. Pass a function that builds each one's own."
            )
        if not callable(fn):
            raise TypeError(
                f"Expected a function that builds a worker's batches, not a {type(fn).__name__}: "
                "`strategy.distribute_datasets_from_function(lambda context: loader)`."
            )
        return self._dataset(OwnSource(fn, self._readers(), self._local.site.workers))

    @eager
    def weigh(self, count: float | Tensor) -> float:
        """Say that this replica's next loss is a mean over `count` things, such as tokens.

        Call it before each such `backward`. Returns the total over replicas, as a Python number.
        With 0 a replica sits the batch out, but still calls `backward` and `step`.
        """
        self._require_own_values("weigh", count)
        return cast(float, self._local.each(weighing.weigh, count))

    @eager
    def mean(self, value: T) -> T:
        """Turn a mean over this replica's share, such as the loss, into the whole batch's mean.

        It weighs replicas as `backward` does. The result is detached, and the same on all.
        """
        return cast(T, self._local.each(weighing.mean, value))

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Postpone the exchange of gradients while they accumulate. The result is the same."""
        own = self._local.own
        replicas = self._local.replicas if own is None else [own]
        for replica in replicas:
            replica.postponing += 1
        try:
            yield
        finally:
            for replica in replicas:
                replica.postponing -= 1

    # ---- Running replicas ----

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Make variables that are created inside this block belong to this strategy."""
        site = self._local.site
        if state.site not in (None, site):
            raise RuntimeError(
                "Another strategy's scope is open. Leave it before entering this one."
            )
        # With a single device there is no doubt where new tensors belong.
        is_settled = self._local.count == 1 and self.device != torch.device("cpu")
        with (
            site.acting(site.own_context(), state.in_run),
            self.device if is_settled else nullcontext(),
        ):
            yield

    def run(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        """Call `fn` once on each replica of this process, with its part of each argument.

        Returns the results' structure, with `PerReplica` leaves where they are not one shared
        object. Grad mode and autocast carry in. If a replica raises, the others are stopped and the
        exception is raised here.
        """
        local = self._local
        require_outside_run(local, "run")
        if not isinstance(args, (tuple, list)):
            raise TypeError(
                f"`args` must be a tuple, not a {type(args).__name__}: `args=(value,)`."
            )

        def work(index: int) -> Any:
            its_args = local.select(args, index) if args else ()
            return fn(*its_args, **local.select(kwargs, index) if kwargs else {})

        return regroup(local.run(work))

    def map(self, fn: Callable[[Any], Any], items: Iterable[Any]) -> PerReplica:
        """Call `fn` on each item, in a share for each replica. `reduce` combines all results."""
        require_outside_run(self._local, "map")
        items, ids = list(items), self._local.site.ids
        shares = [items[share_of(len(items), self.num_replicas, replica)] for replica in ids]
        return Mapped(self._local.run(lambda index: [fn(item) for item in shares[index]]))

    def local_results(self, value: Any) -> tuple[Any, ...]:
        """The components that this process holds of a value or variable, in replica order."""
        return local_results(value, self._local.count)

    def variables(self, model: nn.Module) -> dict[str, Variable]:
        """A prepared model's parameters as mirrored variables, by name."""
        return self._local.variables_of(model)

    def update(
        self,
        var: Variable,
        fn: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        """Call `fn(component, *args)` on each component of `var`, to change it in place."""
        require_outside_run(self._local, "update")
        return cross_replica.update(self._local, var, fn, args, kwargs or {})

    # ---- Combining values ----

    @eager
    def reduce(self, op: str, value: Any, axis: int | None = None) -> Any:
        """Combine the replicas' values by "sum", "mean" or "only_first_replica".

        With `axis` it also reduces along that axis, on which parts may be uneven or empty; a mean
        then goes by the number of elements. Values are tensors, numbers and containers of those.
        """
        require_outside_run(self._local, "reduce")
        return cross_replica.reduce(self._local, op, value, axis)

    def reduce_to(self, op: str, value: Any, destinations: Any) -> Mirrored:
        """Reduce a tensor onto a device, a list of them, or those of a variable or value."""
        return self.batch_reduce_to(op, [(value, destinations)])[0]

    @eager
    def batch_reduce_to(self, op: str, pairs: Iterable[tuple[Any, Any]]) -> list[Mirrored]:
        """`reduce_to` for each (value, destinations), in one fused exchange."""
        require_outside_run(self._local, "reduce_to")
        return cross_replica.batch_reduce_to(self._local, op, list(pairs))

    @eager
    def gather(self, value: Any, axis: int = 0) -> Any:
        """Join the replicas' tensors along `axis`, in order. Parts may be uneven or empty."""
        require_outside_run(self._local, "gather")
        return self._local.each(lambda r, v: reductions.gather(r.group, resolved(v), axis), value)

    # ---- A replica's collectives ----

    def all_reduce(self, tensor: Tensor, op: Op = "sum") -> Tensor:
        """Replace `tensor` by its "sum", "mean", "min" or "max" over replicas, and return it."""
        # A small call takes under a microsecond, so even the `eager` wrapper would show.
        if is_dynamo_compiling() or not self._try_all_reduce(tensor, op):
            self._all_reduce(tensor, op)
        return tensor

    @eager
    def _all_reduce(self, tensor: Tensor, op: Op) -> None:
        if isinstance(tensor, Tensor) and (replica := self._local.own) is not None:
            return replica.group.all_reduce(tensor, op)
        self._require_own_values("all_reduce", tensor)
        if not isinstance(tensor, PerReplica):
            raise TypeError(
                f"`all_reduce` works in place on a tensor, not on a {type(tensor).__name__}. "
                "For numbers and containers use `strategy.reduce('sum', value)`."
            )
        self._local.each(lambda _, own: self.all_reduce(own, op), tensor)

    @eager
    def broadcast(self, value: T, root: int = 0) -> T:
        """Return replica `root`'s value: tensors, JSON scalars, bytes, or containers of those."""
        if not isinstance(root, int) or not 0 <= root < self.num_replicas:
            raise ValueError(f"`root` must be from 0 to {self.num_replicas - 1}, not {root!r}.")
        call = named(f"broadcast(root={root})")

        def receive(replica: Replica, own: Any) -> Any:
            return broadcast_value(replica.group, call, resolved(own), root, replica.device)

        return cast(T, self._local.each(receive, value))

    @eager
    def barrier(self) -> None:
        """Wait until every replica has arrived."""
        self._local.each(lambda replica, _: replica.group.barrier())

    @eager
    def any(self, flag: object) -> bool:
        """Whether `flag` is true on any replica. This is how to stop a loop together."""
        votes = self._local.each(
            lambda r, f: r.group.all_gather_bytes(named("any()"), bytes([bool(f)])), flag
        )
        return b"\1" in votes

    @eager
    def consensus(self, value: object) -> bool:
        """Whether all replicas hold the same value. It takes what `broadcast` does."""
        call = named("consensus()")
        return bool(self._local.each(lambda r, v: all_equal(r.group, call, resolved(v)), value))

    @property
    def _replica(self) -> Replica:
        return self._local.own or self._local.replicas[0]

    def _choose_algorithm(self, algorithm: Algorithm | None) -> Algorithm:
        return SynchronousSGD() if algorithm is None else algorithm

    def _require_own_values(self, method: str, value: object) -> None:
        if self._local.own is None and not isinstance(value, (PerReplica, Unanimous)):
            raise RuntimeError(
                f"`{method}` takes each replica's own value, so it belongs inside a function that "
                "is given to `strategy.run`."
            )

    def _readers(self) -> Readers:
        if self._local.count > 1:
            require_outside_run(self._local, "distribute_dataset")
        ids = self._local.site.ids
        return Readers(range(ids[0], ids[-1] + 1), self.num_replicas)

    def _dataset(self, source: Source) -> DistributedDataset:
        site, ledgers = self._local.site, [replica.ledger for replica in self._local.replicas]
        consumers = Consumers(site.workers, ledgers, site.devices, partial(regroup, batches=True))
        return DistributedDataset(source, consumers, next(self._datasets))
