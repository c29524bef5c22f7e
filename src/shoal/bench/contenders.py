"""The ways to train a workload: Shoal as set up, tuned DDP, no communication, or one process."""

import inspect
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from typer import Option

import shoal
from shoal import Algorithm, GradientMonitor, Strategy
from shoal.bench.runner import Json, Replicas
from shoal.bench.workloads import OPTIMIZERS, Models, trainee
from shoal.cluster.addresses import LOOPBACK, loopback_interface
from shoal.cluster.rendezvous import serve_store

LOOPS = {"Shoal": "the per-replica loop", "whole": "the whole-batch loop"}
_CHOICES = {
    "optimizer": tuple(OPTIMIZERS),
    "device": ("cpu", "cuda"),
    "transport": ("auto", "shm", "gloo"),
    "algorithm": ("sync", "pair", "sma", "adaptive", "local", "diloco", "ps", "ps-sync", "none"),
}
_TAKING_STEPS: dict[str, Callable[[int], Algorithm]] = {
    "adaptive": shoal.AdaptiveSGD,
    "local": shoal.LocalSGD,
    "diloco": shoal.DiLoCo,
}
_DEFAULT_STEPS = 16
_STRAGGLER_SLOWNESS = 4


def _one_of(option: str, remark: str = "") -> Any:
    return Option(help=f"One of {', '.join(_CHOICES[option])}. {remark}")


@dataclass
class Setup:
    """The options of `shoal bench train`, checked before any process starts."""

    replicas: Replicas = 2
    rounds: Annotated[
        int | None, Option(min=1, help="Turns for each. [default: 9; 5 with a link or a straggler]")
    ] = None
    seconds: Annotated[
        float | None, Option(min=0.001, help="A turn's length. [default: 0.5, or 50 T if longer]")
    ] = None
    model: Models = None
    optimizer: Annotated[str | None, _one_of("optimizer", "[default: the workload's own]")] = None
    device: Annotated[str, _one_of("device", "With a GPU each, DDP runs on NCCL.")] = "cpu"
    local_batch_norm: Annotated[
        bool, Option("--local-batch-norm", help="BatchNorm sees a replica's own rows, in DDP too.")
    ] = False
    algorithm: Annotated[
        str, _one_of("algorithm", "Add a period, or adaptive's step of change, as in local:16.")
    ] = "sync"
    fuse: Annotated[bool, Option(help="Send tensors together (sync and pair).")] = True
    transport: Annotated[str | None, _one_of("transport")] = None
    hierarchical: Annotated[bool, Option(help="Add up within each host first.")] = True
    compression: Annotated[str | None, Option(help="bf16, between hosts.")] = None
    monitor: Annotated[bool, Option(help="Add a contender with a GradientMonitor.")] = False
    monitor_every: Annotated[
        int | None, Option(min=1, help="Steps to a measurement. It implies --monitor.")
    ] = None
    straggler: Annotated[
        float, Option(min=0, metavar="T", help="Replicas sleep T seconds a step, and the last 4 T.")
    ] = 0
    link: Annotated[
        str | None,
        Option(help="Use two network namespaces, joined at a rate (1gbit, or none). Needs root."),
    ] = None
    hosts: Annotated[int, Option(min=1, help="Act as this many hosts, joined by loopback.")] = 1
    memory: Annotated[
        bool | None, Option(help="Measure memory too. [default: for a plain step on CPUs]")
    ] = None
    as_json: Json = False

    def __post_init__(self) -> None:
        self.rule, colon, steps = self.algorithm.partition(":")
        self.servers, self.on_gpus = int(self.rule in ("ps", "ps-sync")), self.device == "cuda"
        self.hosts = 2 if self.link and self.hosts == 1 else self.hosts
        self.monitor_every = self.monitor_every or (
            GradientMonitor().every if self.monitor else None
        )
        self.is_plain = not (self.monitor_every or self.straggler)
        for option, choices in _CHOICES.items():
            given = self.rule if option == "algorithm" else getattr(self, option)
            if given not in (None, *choices):
                raise ValueError(f"Unknown {option} {given!r}. Use one of {', '.join(choices)}.")
        if colon and not (self.rule in _TAKING_STEPS and steps.isdecimal()):
            takers = ", ".join(_TAKING_STEPS)
            raise ValueError(f"Only {takers} take a number of steps, as in local:16.")
        self._check_combinations()
        self.make_algorithm()

    def _check_combinations(self) -> None:
        rule, hosts, is_sync = self.rule, self.hosts, self.rule == "sync"
        several_hosts = "--link" if self.link else "--hosts"
        one_host_only = rule if self.servers else self.on_gpus and "cuda"
        for option, is_at_odds, other in (
            ("--no-fuse", not self.fuse and rule not in ("sync", "pair"), rule),
            ("--no-hierarchical", not self.hierarchical and not is_sync, rule),
            ("--local-batch-norm", self.local_batch_norm and not is_sync, rule),
            ("--compression", self.compression and not is_sync, rule),
            ("--monitor", self.monitor_every and not is_sync, rule),
            ("--hosts", self.link and hosts != 2, "a link, which joins two hosts"),
            (several_hosts, hosts > 1 and one_host_only, f"{one_host_only}, which has one host"),
            ("--device", self.servers and self.on_gpus, f"{rule}, which is measured on CPUs"),
            ("--memory", self.memory and not self.can_be_weighed, "GPUs, servers or several hosts"),
        ):
            if is_at_odds:
                raise ValueError(f"`{option}` does not apply to {other}. Leave it out.")
        if not 0 <= self.straggler < math.inf:
            raise ValueError(f"`--straggler` takes seconds, not {self.straggler}.")
        if self.replicas % hosts:
            raise ValueError(f"Hosts must share replicas evenly. Give `-n` a multiple of {hosts}.")

    @property
    def can_be_weighed(self) -> bool:
        return not (self.hosts > 1 or self.servers or self.on_gpus)

    @property
    def ddp_backend(self) -> str:
        """NCCL refuses ranks that share a GPU."""
        return "nccl" if self.on_gpus and torch.cuda.device_count() >= self.replicas else "gloo"

    def make_strategy(self) -> Strategy:
        if self.servers:
            options: Any = {"synchronous": self.rule == "ps-sync", "transport": self.transport}
            return shoal.ParameterServerStrategy(["cpu"], **options)
        if self.hosts > 1 and not self.link:
            # Processes that name different hosts share no memory, and talk over loopback.
            host = int(os.environ["RANK"]) * self.hosts // self.replicas
            os.environ["SHOAL_HOST"] = f"host-{host}"
        devices = None if self.on_gpus else ["cpu"]
        return shoal.MultiWorkerMirroredStrategy(devices, transport=self.transport)

    def make_algorithm(self, monitor: GradientMonitor | None = None) -> Algorithm | None:
        """None if the servers have the rule, or if there is no rule."""
        if self.rule in _TAKING_STEPS:
            return _TAKING_STEPS[self.rule](int(self.algorithm.partition(":")[2] or _DEFAULT_STEPS))
        if self.rule == "sync":
            options = {name: vars(self)[name] for name in ("fuse", "hierarchical", "compression")}
            is_global = not self.local_batch_norm
            return shoal.SynchronousSGD(global_batch_norm=is_global, monitor=monitor, **options)
        if self.rule == "pair":
            return shoal.PairAveraging(fuse=self.fuse)
        return shoal.SynchronousAveraging() if self.rule == "sma" else None

    def join_torch_group(self, strategy: Strategy) -> None:
        """Make the strategy's replicas torch's default group, for DDP."""
        if self.servers:  # The launcher's variables would count the servers too.
            return join_gloo(strategy)
        if self.ddp_backend == "nccl":
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={loopback_interface()}")
        dist.init_process_group(self.ddp_backend)


class Contender:
    """`who` is one of `LOOPS`, "monitored", "DDP", "limit", or "one" process with all the rows.

    A call takes a whole period of steps, so that every turn holds its fair share of the ones that
    cost more.
    """

    def __init__(self, strategy: Strategy, setup: Setup, workload: str, who: str) -> None:
        self.trainee = own = trainee(
            workload, strategy.replica_id, setup.optimizer, strategy.device
        )
        self.model_bytes = sum(parameter.nbytes for parameter in own.model.parameters())
        self.period = 1
        if who in ("whole", "one"):
            own.batch = strategy.gather(own.batch)
        if who == "whole":
            strategy.distribute(own.model, algorithm=setup.make_algorithm())
        elif who == "DDP":
            # `SyncBatchNorm` runs only on GPUs, so on CPUs DDP's statistics are always local.
            if setup.on_gpus and setup.rule == "sync" and not setup.local_batch_norm:
                own.model = nn.SyncBatchNorm.convert_sync_batchnorm(own.model)
            own.model = tuned_ddp(own.model)
        elif who in ("Shoal", "monitored") and setup.rule != "none":
            every = setup.monitor_every if who == "monitored" else None
            algorithm = setup.make_algorithm(GradientMonitor(every=every) if every else None)
            own.prepare(strategy, algorithm=algorithm)
            self.period = every or getattr(algorithm, "sync_every", 1)
        is_last = strategy.replica_id == strategy.num_replicas - 1
        self._sleep_seconds = setup.straggler * (_STRAGGLER_SLOWNESS if is_last else 1)

    def __call__(self) -> None:
        for _ in range(self.period):
            if self._sleep_seconds:
                time.sleep(self._sleep_seconds)
            self.trainee()


def tuned_ddp(model: nn.Module) -> nn.Module:
    # Shoal sends no buffers in a step, so neither must DDP. Later torches renamed the option.
    is_renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    unsent: Any = {"forward_sync_buffers" if is_renamed else "broadcast_buffers": False}
    return DistributedDataParallel(model, gradient_as_bucket_view=True, static_graph=True, **unsent)


def join_gloo(strategy: Strategy) -> None:
    """Make the strategy's replicas, on one host, torch's default group, however they started."""
    served = serve_store(LOOPBACK, 0) if strategy.is_chief else None
    port = strategy.broadcast(served.port if served else 0)
    store = served or dist.TCPStore(LOOPBACK, port)
    rank, size = strategy.replica_id, strategy.num_replicas
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
