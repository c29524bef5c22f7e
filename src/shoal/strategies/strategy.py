"""What every strategy can do."""

import builtins
import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, Self, TypeVar, cast, overload

import torch
from torch import Tensor, nn

from shoal import libraries
from shoal.algorithms.algorithm import Algorithm
from shoal.algorithms.equalising import average_model, require_equal_weights
from shoal.algorithms.replica import Replica
from shoal.algorithms.synchronous_sgd import SynchronousSGD
from shoal.base import duplicate_output, environment, timeline
from shoal.base.arguments import Classes
from shoal.base.errors import name_replicas
from shoal.cluster import launched
from shoal.cluster.deadline import rescue_after
from shoal.compat.core import eager
from shoal.data.dataset import DistributedDataset, source_for
from shoal.data.own import InputContext, OwnSource
from shoal.groups.connect import alone
from shoal.groups.group import Group
from shoal.groups.thread_barrier import ThreadBarrier
from shoal.groups.threads import ThreadGroup
from shoal.parameter_server.client import Servers
from shoal.peers.store import PeerStore
from shoal.replicas.context import WorkerContext
from shoal.replicas.distributed import PerReplica
from shoal.replicas.runner import ReplicaRunner
from shoal.replicas.tensor_like import resolved
from shoal.sharding.blocks import Shard
from shoal.sharding.model import full_state_dict
from shoal.sharding.weight_files import Weights
from shoal.strategies import distributing, resizing, seed
from shoal.strategies.collectives import Collectives
from shoal.strategies.devices import reduces_on_one_device
from shoal.strategies.local import LocalReplicas
from shoal.strategies.running import Running
from shoal.strategies.threaded import ThreadedReplicas
from shoal.whole import files
from shoal.whole.context import Context

log = logging.getLogger("shoal")

T = TypeVar("T")
Model = TypeVar("Model", bound=nn.Module)


class Strategy(Collectives, Running):
    """Says where the replicas of a job live, and lets them work together.

    Unless a method says otherwise, every replica calls it, in the same order. If they do not, all
    raise `MismatchError`. If one is gone the rest raise `ReplicaLostError`; if late, `StallError`.

    With one replica in the process, top-level code is that replica. With several, a replica's code
    is what is given to `run`, and top-level code speaks for them all, with `PerReplica` values.

    Attributes:
        cluster: The job's `ClusterSpec`, if it was described by one.
        task: This process's type and index in it.
    """

    cluster: Any = None
    task: tuple[str, int] | None = None

    def __init__(
        self,
        devices: Sequence[torch.device],
        workers: Group | None = None,
        *,
        central: torch.device | None = None,
        servers: Servers | None = None,
        concurrent: bool = False,
        cross_device_ops: str | None = None,
        timeout: float | None = None,
    ) -> None:
        count, timeout = len(devices), environment.timeout(timeout)
        workers = workers or alone(count)
        on_one = reduces_on_one_device(devices, concurrent, cross_device_ops)
        barriers: list[ThreadBarrier] = []
        threads = [ThreadGroup(index, count, barriers, on_one) for index in range(count)]
        remote = None if servers is None else servers.empty_variable
        self._context = context = WorkerContext(self, workers, threads, devices, central, remote)
        if count == 1:
            super().__init__(LocalReplicas(context, servers, timeout), on_one)
        else:
            runner = ReplicaRunner(context, barriers, concurrent, timeout)
            super().__init__(ThreadedReplicas(context, runner, timeout), on_one)
        seed.share_streams(workers, devices)
        group = self._replica.group
        transport = f"nccl+{group.transport}" if group.on_nccl else group.transport
        launched.on_strategy(self.num_replicas, devices[0].type, transport)
        log.info("%r%s", self, f", task {self.task} of {self.cluster}" if self.cluster else "")

    def __repr__(self) -> str:
        who = f"{name_replicas(self._context.ids)} of {self.num_replicas}"
        where = ", ".join(map(str, self.devices))
        return f"<{type(self).__name__}: {who} on {where}, {self._replica.group.transport}>"

    def close(self) -> None:
        """Remove every hook, and free the threads, sockets and memory. A second call does nothing.

        The models and optimizers that were given to `prepare` are then plain, and a new strategy
        can prepare them. This one still says who it is; any other use of it, its datasets or its
        proxies raises `RuntimeError`. If the peer store is in use, this serves it until all close.

        On a parameter server, first call `synchronize(model)` and `optimizer.state_dict()`, to keep
        the latest state. A `with` block that ends in an exception waits for nobody.
        """
        self._close(has_failed=False)

    def __enter__(self) -> Self:
        self._context.require_open("`with`")
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """As `close`; but after an exception, other than a clean exit, it waits for nobody."""
        is_clean = error is None or (isinstance(error, SystemExit) and not error.code)
        self._close(has_failed=not is_clean)

    # ---- Who am I ----

    @property
    def num_replicas(self) -> int:
        """How many replicas the whole job has."""
        return self._context.size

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
        """The running replica's; in cross-replica code, this process's first."""
        return self._replica.device

    @property
    def devices(self) -> tuple[torch.device, ...]:
        """The devices of this process's replicas."""
        return tuple(self._context.devices)

    @property
    def device_indices(self) -> PerReplica:
        """Given to `run`, this is each replica's position in `devices`."""
        return PerReplica(range(self._local.count))

    @property
    def parameter_devices(self) -> tuple[Any, ...]:
        """Where variables live."""
        central = self._context.central_device
        return self.devices if central is None else (central,)

    def print(self, *values: object, **options: Any) -> None:
        """`print`, on the chief only. It involves no other replica."""
        if self.is_chief:
            builtins.print(*values, **options)

    # ---- The whole-batch loop ----

    def distribute(
        self,
        thing: T,
        /,
        *,
        batch_dim: int | None = None,
        algorithm: Algorithm | None = None,
        shard: Shard = False,
        weights: Weights | None = None,
        row_wise: Classes = (),
        skip_padding: bool = False,
    ) -> T:
        """Divide a model's work among the replicas, while each runs the one-process script.

        Returns the same model, with the chief's weights. Every replica calls it with the whole
        batch, and gets the whole batch's outputs and gradients. Optimizers may be made before or
        after. Given a loader instead, it returns one with the same batches, of which each replica
        loads only its own rows. A model may be given again, and then has the latest options;
        a sharded one must get the same.

        Args:
            batch_dim: The axis of the rows in the model's first tensor. By default it is found,
                which for a fused kernel with rows along axis 1 takes a run of the whole batch.
            algorithm: A `SynchronousSGD`, for its options.
            shard: Whether to divide the weights, gradients and optimizer state too; or the classes
                of the blocks that are gathered one at a time.
            weights: A safetensors file, a list of them, or a folder, to load into a model that may
                be on the meta device. Of a sharded model each replica reads only its own rows. List
                any part that is new too, as in `[path, model.head]`: it is not loaded. If
                they do not fit, all raise `CheckpointError`, and the model is left as it was.
            row_wise: Classes of modules that treat each row by itself. They are divided on your
                word, unless they have a hook inside. `shoal check` tests the claim.
            skip_padding: Whether to leave out the positions that an `attention_mask` hides at the
                ends of rows, and give replicas equal numbers of tokens. Their outputs are zeros,
                and a gradient that reaches one is an error.
        """
        whole = self._whole("distribute")
        duplicate_output.announce()
        files.watch(whole)
        libraries.show_one_process(whole)
        options = batch_dim, algorithm, shard, weights, row_wise, skip_padding
        if not isinstance(thing, nn.Module):
            has_options = options != (None, None, False, None, (), False)
            return cast(T, distributing.distribute_loader(whole, thing, has_options))
        distributing.distribute_model(whole, thing, *options)
        timeline.training_begins()
        return thing

    def alone(self) -> AbstractContextManager[None]:
        """In this block a replica may call distributed models by itself, as to sample on the chief.

        What it draws at random there leaves the streams that all replicas share as they were.
        """
        return self._whole("alone").alone()

    def explain(self, model: nn.Module) -> str:
        """Say which of a distributed model's modules are divided, which are not and why, and what
        was gathered. It involves no other replica.

        The figures count multiply-adds in the forward of calls 1, 2, 4 and so on. Lookups,
        scatters, softmax and custom operators count one an element; kernels that take addresses,
        nothing.
        """
        return distributing.explain(model, self.num_replicas)

    # ---- The per-replica loop ----

    @overload
    def prepare(
        self,
        model: Model,
        *,
        algorithm: Algorithm | None = None,
        shard: Shard = False,
        weights: Weights | None = None,
    ) -> Model: ...

    @overload
    def prepare(
        self,
        model: Model,
        *optimizers: Any,
        algorithm: Algorithm | None = None,
        shard: Shard = False,
        weights: Weights | None = None,
    ) -> tuple[Model, *tuple[Any, ...]]: ...

    def prepare(
        self,
        model: Any,
        *optimizers: Any,
        algorithm: Algorithm | None = None,
        shard: Shard = False,
        weights: Weights | None = None,
    ) -> Any:
        """Move `model` to this replica's device, give it the chief's weights, and keep it in step.

        Returns `(model, *optimizers)`, or the model alone if there is no optimizer. With one
        replica in the process they are the objects that were passed in, with hooks that copies and
        pickles leave out. With several they are proxies for the running replica's copy.
        `algorithm` defaults to `SynchronousSGD()`. See `distribute` for `shard` and `weights`.

        An optimizer that draws random numbers gets a stream that all replicas share, except on
        concurrent threads. Under central storage, first run a batch through a model with lazy
        layers.
        """
        algorithm = self._choose_algorithm(algorithm)
        prepared = self._local.prepare(model, optimizers, algorithm, shard, weights)
        return tuple(prepared) if optimizers else prepared[0]

    def full_state_dict(self, model: nn.Module) -> dict[str, Any]:
        """On the chief, a plain copy of the state dict on the CPU, be the model sharded or not.

        The other replicas get an empty dict.
        """
        self._local.require_whole_process("full_state_dict")
        return full_state_dict(self._local.select(model, 0), self.is_chief)

    def synchronize(self, model: nn.Module) -> None:
        """Average the weights and buffers of replicas that an algorithm has let drift apart."""
        self._on_copies(average_model, model)

    def check_replicas(self, model: nn.Module) -> None:
        """Compare checksums, and raise `MismatchError` naming each parameter that differs."""
        self._on_copies(require_equal_weights, model)

    @property
    def store(self) -> PeerStore:
        """The peer store. It starts serving at the first `save`."""
        return self._local.store

    def distribute_dataset(self, loader: Iterable[Any]) -> DistributedDataset:
        """Split each of `loader`'s batches among the replicas, with nothing padded or repeated.

        `loader` is a `DataLoader`, the same on every replica, whose `batch_size` is the global
        batch; or a list of batches. Shares are consecutive and differ by at most one row.

        Each pass reads the loader as it then is, so change it on every replica. With your own
        `collate_fn`, a share counts by the rows that it returns, and fetching a batch is a
        collective. Shoal may call a copy of that function on copies of a sample. After a resume
        `itertools.cycle` would repeat part of an epoch: write `while True: yield from batches`.
        """
        distributing.require_plain_loader(loader)
        with seed.of_job().drawing_for_shoal():  # The dataset draws a seed for its shuffles.
            return self._local.dataset(partial(source_for, loader))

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
        return self._local.dataset(lambda readers: OwnSource(fn, readers, self._local.workers))

    @eager
    def weigh(self, count: float | Tensor) -> float:
        """Say that this replica's next loss is a mean over `count` things, such as tokens.

        Shoal finds that by itself for torch's own means. For any other, or for `mean` to go by it
        too, call this before each such `backward`. Returns the total over replicas, as a Python
        number. With 0 a replica sits the batch out, but still calls `backward` and `step`.

        To keep its rows out of BatchNorm too, call `weigh(0)` before the forward. Under an
        asynchronous algorithm this returns the replica's own count.
        """
        self._require_own_values("weigh", count)
        return cast(float, self._local.collective(lambda own, n: own.loop.state_count(n), count))

    @eager
    def mean(self, value: T) -> T:
        """Turn a mean over this replica's share, such as the loss, into the whole batch's mean.

        Replicas count by their rows, or by `weigh`. The result is detached, and the same on all.
        """
        return cast(T, self._local.collective(lambda own, v: own.loop.mean(resolved(v)), value))

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Postpone the exchange of gradients while they accumulate. The result is the same."""
        self._context.require_open("`no_sync`")
        own = self._local.own
        with ExitStack() as stack:
            for replica in self._local.replicas if own is None else [own]:
                stack.enter_context(replica.step.no_sync())
            yield

    # ---- The job's size ----

    def resize(self, n: int) -> None:
        """Go on with `n` replicas, from the next `Checkpointer.save`.

        That saves and exits, and `shoal run` starts the script again at the new size, using up no
        restart. Asking for the present size does nothing but cancel an earlier request. Raises
        `ShoalError`, after which training can go on, under another launcher, with no Checkpointer
        that has been restored, or beyond the listed hosts' slots.
        """
        resizing.request(self._local, n)

    @property
    def _replica(self) -> Replica:
        return self._local.own or self._local.replicas[0]

    def _whole(self, method: str) -> Context:
        self._context.require_open(f"`{method}`")
        if self._local.whole is None:
            raise ValueError(
                f"`{method}` belongs to the whole-batch loop, which needs one replica in each "
                f"process and no parameter server, unlike this {type(self).__name__}. Use "
                "`shoal run -n 4` with `shoal.distribute(model)`, or else `strategy.prepare`."
            )
        return self._local.whole

    def _on_copies(self, fn: Callable[[Replica, Any], None], model: nn.Module) -> None:
        local = self._local
        local.for_each(lambda index: fn(local.replicas[index], local.select(model, index)))

    def _choose_algorithm(self, algorithm: Algorithm | None) -> Algorithm:
        return SynchronousSGD() if algorithm is None else algorithm

    def _close(self, has_failed: bool) -> None:
        if not self._context.is_closed:
            self._local.require_outside_run("close")
            rescue_after(sys.exception())  # As in a `with` or `finally` that an error ends.
            self._try_all_reduce = lambda tensor, op: False  # The slow path explains.
            self._local.close(has_failed)
