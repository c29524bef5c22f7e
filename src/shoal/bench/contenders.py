"""The ways to train a workload: Shoal as set up, tuned DDP, no communication, or one process."""

import inspect
import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import shoal
from shoal import Algorithm, GradientMonitor, Strategy
from shoal.bench.timing import Solo
from shoal.bench.workloads import OPTIMIZERS, build_for_training, find, train_step
from shoal.cluster.addresses import LOOPBACK
from shoal.cluster.rendezvous import serve_store
from shoal.launcher.generation import loopback_interface

ALGORITHMS = ("sync", "pair", "sma", "adaptive", "local", "diloco", "ps", "ps-sync", "none")

_TAKING_STEPS: dict[str, Callable[[int], Algorithm]] = {
    "adaptive": shoal.AdaptiveSGD,
    "local": shoal.LocalSGD,
    "diloco": shoal.DiLoCo,
}
_DEFAULT_STEPS = 16
_STRAGGLER_SLOWNESS = 4


@dataclass(frozen=True)
class Setup:
    """What `shoal bench train` was asked to measure, checked before any process starts."""

    workload: str = "small-mlp"
    optimizer: str = "adamw"
    algorithm: str = "sync"
    fuse: bool = True
    transport: str | None = None
    hierarchical: bool = True
    compression: Any = None  # `SynchronousSGD` checks it.
    monitor_every: int | None = None
    straggler_seconds: float = 0
    link: str | None = None  # A rate, or "none" for no limit.
    hosts: int = 1
    device: str = "cpu"
    global_batch_norm: bool = True

    def __post_init__(self) -> None:
        if self.optimizer not in OPTIMIZERS:
            raise ValueError(
                f"Unknown optimizer {self.optimizer!r}. Use one of {', '.join(OPTIMIZERS)}."
            )
        name, colon, steps = self.algorithm.partition(":")
        if name not in ALGORITHMS or (colon and not (name in _TAKING_STEPS and steps.isdecimal())):
            raise ValueError(
                f"Unknown algorithm {self.algorithm!r}. Use one of {', '.join(ALGORITHMS)}. Only "
                f"{', '.join(_TAKING_STEPS)} take a number of steps, as in local:16."
            )
        for option, is_given, names in (
            ("--no-fuse", not self.fuse, ("sync", "pair")),
            ("--no-hierarchical", not self.hierarchical, ("sync",)),
            ("--local-batch-norm", not self.global_batch_norm, ("sync",)),
            ("--compression", self.compression, ("sync",)),
            ("--monitor", self.monitor_every, ("sync",)),
        ):
            if is_given and name not in names:
                raise ValueError(
                    f"`{option}` does not apply to {name}. Leave it out, or use "
                    f"`--algorithm {' or '.join(names)}`."
                )
        if self.device not in ("cpu", "cuda"):
            raise ValueError(f"Unknown device {self.device!r}. Use cpu or cuda.")
        if self.link and self.hosts != 2:
            raise ValueError(f"A link joins two hosts, not {self.hosts}. Leave `--hosts` out.")
        if self.hosts > 1 and (self.servers or self.on_gpus):
            what, option = name if self.servers else self.device, "link" if self.link else "hosts"
            raise ValueError(f"{what} is measured on one host. Leave `--{option}` out.")
        if self.servers and self.on_gpus:
            raise ValueError(f"{name} is measured on CPUs. Leave `--device` out.")
        if not 0 <= self.straggler_seconds < math.inf:
            raise ValueError(f"`--straggler` takes seconds, not {self.straggler_seconds}.")
        if self.transport not in (None, "auto", "shm", "gloo"):
            raise ValueError(f"Unknown transport {self.transport!r}. Use auto, shm or gloo.")
        self.make_algorithm()

    @property
    def servers(self) -> int:
        return int(self.algorithm in ("ps", "ps-sync"))

    @property
    def on_gpus(self) -> bool:
        return self.device == "cuda"

    @property
    def is_asynchronous(self) -> bool:
        return self.algorithm in ("pair", "ps", "none")

    @property
    def has_whole_batch_loop(self) -> bool:
        return self.algorithm == "sync" and not (self.monitor_every or self.straggler_seconds)

    @property
    def has_one_process(self) -> bool:
        """Whether a single process could have all that the replicas have, and do their work."""
        return not (self.on_gpus or self.hosts > 1 or self.straggler_seconds)

    def make_strategy(self) -> Strategy:
        if self.servers:
            synchronous = not self.is_asynchronous
            return shoal.ParameterServerStrategy(
                ["cpu"], synchronous=synchronous, transport=self.transport
            )
        if self.hosts > 1 and not self.link:
            # Processes that name different hosts share no memory, and talk over loopback.
            rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
            os.environ["SHOAL_HOST"] = f"host-{rank * self.hosts // size}"
        devices = None if self.on_gpus else ["cpu"]
        return shoal.MultiWorkerMirroredStrategy(devices, transport=self.transport)

    def ddp_backend(self, replicas: int) -> str:
        """NCCL refuses ranks that share a GPU."""
        return "nccl" if self.on_gpus and torch.cuda.device_count() >= replicas else "gloo"

    def make_algorithm(self, monitor: GradientMonitor | None = None) -> Algorithm | None:
        """None if the servers have the rule, or if there is no rule."""
        name, _, steps = self.algorithm.partition(":")
        if name in _TAKING_STEPS:
            return _TAKING_STEPS[name](int(steps or _DEFAULT_STEPS))
        if name == "sync":
            return shoal.SynchronousSGD(
                global_batch_norm=self.global_batch_norm,
                fuse=self.fuse,
                hierarchical=self.hierarchical,
                compression=self.compression,
                monitor=monitor,
            )
        if name == "pair":
            return shoal.PairAveraging(fuse=self.fuse)
        return shoal.SynchronousAveraging() if name == "sma" else None


class Contender:
    """`who` is "Shoal", "whole", "monitored", "DDP" or "limit". The first is the per-replica loop,
    and the second the whole-batch one.

    A call takes a whole period of steps, so that every turn holds its fair share of the ones that
    cost more.
    """

    def __init__(self, strategy: Strategy, setup: Setup, who: str) -> None:
        model, optimizer, x, y = build_for_training(
            setup.workload, strategy.replica_id, setup.optimizer, strategy.device
        )
        self.rows = len(x)
        self.model_bytes = sum(parameter.nbytes for parameter in model.parameters())
        self.is_independent = who == "limit" or (who != "DDP" and setup.is_asynchronous)
        self.period = 1
        if who == "DDP":
            model = tuned_ddp(model, setup)
        elif who == "whole":
            x, y = strategy.gather((x, y))
            model = strategy.distribute(model, algorithm=setup.make_algorithm())
        elif who != "limit" and setup.algorithm != "none":
            every = setup.monitor_every if who == "monitored" else None
            algorithm = setup.make_algorithm(GradientMonitor(every=every) if every else None)
            model, optimizer = strategy.prepare(model, optimizer, algorithm=algorithm)
            self.period = every or getattr(algorithm, "sync_every", 1)
        self.model = model
        self._train = partial(train_step, model, optimizer, x, y, find(setup.workload).clips)
        is_last = strategy.replica_id == strategy.num_replicas - 1
        self._sleep_seconds = setup.straggler_seconds * (_STRAGGLER_SLOWNESS if is_last else 1)

    def __call__(self) -> None:
        for _ in range(self.period):
            self.step()

    def step(self) -> None:
        if self._sleep_seconds:
            time.sleep(self._sleep_seconds)
        self._train()


def one_process(strategy: Strategy, setup: Setup) -> Solo:
    """Plain PyTorch on all the replicas' rows: what a user would run without distributing."""
    model, optimizer, x, y = build_for_training(
        setup.workload, strategy.replica_id, setup.optimizer
    )
    x, y = strategy.gather((x, y))
    return Solo(partial(train_step, model, optimizer, x, y, find(setup.workload).clips))


def tuned_ddp(model: nn.Module, setup: Setup) -> nn.Module:
    # `SyncBatchNorm` runs only on GPUs, so on CPUs DDP's statistics are always local.
    if setup.on_gpus and setup.algorithm == "sync" and setup.global_batch_norm:
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    # Shoal sends no buffers in a step, so neither must DDP. Later torches renamed the option.
    is_renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    options: Any = {"forward_sync_buffers" if is_renamed else "broadcast_buffers": False}
    return DistributedDataParallel(
        model, gradient_as_bucket_view=True, static_graph=True, **options
    )


def join_torch_group(strategy: Strategy, setup: Setup) -> None:
    """Make the strategy's replicas torch's default group, for DDP."""
    if setup.servers:  # The launcher's variables would count the servers too.
        join_gloo(strategy)
    elif setup.ddp_backend(strategy.num_replicas) == "nccl":
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={loopback_interface()}")
        dist.init_process_group("nccl")
    else:
        dist.init_process_group("gloo")


def join_gloo(strategy: Strategy) -> None:
    """Make the strategy's replicas, on one host, torch's default group, however they started."""
    served = serve_store(LOOPBACK, 0) if strategy.is_chief else None
    port = strategy.broadcast(served.port if served else 0)
    store = served or dist.TCPStore(LOOPBACK, port)
    rank, size = strategy.replica_id, strategy.num_replicas
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)


@contextmanager
def leaving_torch_group() -> Iterator[None]:
    """Decorate a measurement with it: the group then outlasts the DDP models among the locals."""
    yield
    if dist.is_initialized():
        dist.destroy_process_group()
