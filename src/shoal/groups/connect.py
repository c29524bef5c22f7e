"""Forming the group of a job's processes, on the best transport that works for all of them."""

from collections.abc import Sequence
from functools import partial

import torch.distributed as dist

from shoal.base import environment
from shoal.cluster.addresses import (
    LOOPBACK,
    address_towards,
    gloo_interface,
    interface_address,
    shares_loopback,
)
from shoal.cluster.job import Job
from shoal.cluster.rendezvous import job_store, seen_from_outside
from shoal.groups.bootstrap import Bootstrap, ClaimGpus
from shoal.groups.distributed import DistributedGroup
from shoal.groups.group import Group, GroupSpec, Origin
from shoal.groups.nccl import NcclGroup
from shoal.groups.nested import NestedGroup
from shoal.groups.threads import ThreadGroup

TRANSPORTS = ("auto", "shm", "gloo")


def choose_transport(transport: str | None) -> str:
    """`transport` if given, else `SHOAL_TRANSPORT`, else "auto"."""
    chosen = transport or environment.transport()
    if chosen not in TRANSPORTS:
        raise ValueError(f"Unknown transport {chosen!r}. Use 'auto', 'shm' or 'gloo'.")
    return chosen


def alone(replicas: int) -> Group:
    """The group of workers of a job that has only this one."""
    spec = GroupSpec(0, [range(replicas)], "threads", "the job is a single process")
    return ThreadGroup(0, 1, [], spec=spec)


def connect(
    job: Job,
    transport: str,
    timeout: float,
    on_gpu: bool = False,
    replicas: int = 1,
    claim_gpus: ClaimGpus | None = None,
) -> Group:
    """Join the job's other processes, each of which calls this."""
    if job.size == 1:
        return alone(replicas)
    store = job_store(job, timeout)
    bootstrap = Bootstrap(
        store, job.rank, job.size, timeout, transport, on_gpu, replicas, claim_gpus
    )
    origin = Origin(seen_from_outside(job, store), store, bootstrap.processes)
    # NCCL needs no threads for this, and a thread would not know a shared GPU's current stream.
    overlaps = bootstrap.spans_hosts and not bootstrap.has_gpus
    lanes = [_build(bootstrap, origin, f"lane {number}") for number in range(2 * overlaps)]
    group = _build(bootstrap, origin, "main", lanes)
    group.barrier()  # Nobody may exit, and take the store along, while others still read it.
    return group


def _build(bootstrap: Bootstrap, origin: Origin, name: str, lanes: Sequence[Group] = ()) -> Group:
    """A group of all the processes. `name` keeps its keys in the store apart from others'."""
    everyone = [[rank] for rank in range(len(bootstrap.processes))]
    local = [[rank] for rank in bootstrap.local_ranks]
    part = partial(bootstrap.spec, is_lenient=name != "main")

    def whole(transport: str, reason: str) -> GroupSpec:
        return part(everyone, transport, reason=reason, origin=origin, lanes=lanes)

    def distributed(key: str, spec: GroupSpec, is_late: bool = False) -> Group:
        # Gloo locks its connection to the store while it waits for the other members. Groups that
        # form in training would deadlock on a shared one, as members may form them in any order.
        store = (origin.store.clone() if is_late else origin.store).within(f"{name}/{key}")
        kind = NcclGroup if spec.on_gpus and dist.is_nccl_available() else DistributedGroup
        return kind(spec, store, listening_address(origin), _gloo_address(origin))

    if bootstrap.transport == "gloo":
        return distributed("all", whole("gloo", "it was asked for"))
    if bootstrap.on_gpus and bootstrap.transport == "auto":  # NCCL knows the topology best.
        return distributed("all", whole("gloo", "NCCL carries the GPUs' tensors"))
    region, parts, failure = bootstrap.map_memory()
    if region and len(parts) == 1:
        return bootstrap.shared_group(whole("shm", "all processes are on one host"), region)
    if len(parts) == len(everyone):
        return distributed("all", whole("gloo", failure or "each host has one process"))

    inner = bootstrap.shared_group(part(local, "shm"), region) if region else alone(1)
    outer = distributed("leaders", part(parts, "gloo")) if inner.rank == 0 else None
    spec = whole("shm+gloo", f"the processes are on {len(parts)} hosts")
    make_flat = partial(distributed, "all", part(everyone, "gloo"), is_late=True)
    return NestedGroup(spec, inner, outer, parts, make_flat)


def listening_address(origin: Origin) -> str:
    """Where this process listens for the job's others."""
    named = gloo_interface() or None
    return _gloo_address(origin) or interface_address(named, origin.job.host) or LOOPBACK


def _gloo_address(origin: Origin) -> str | None:
    """None leaves it to torch. One host's job stays on loopback even if an interface is named."""
    if all(process.is_visible and shares_loopback(process.pid) for process in origin.processes):
        return LOOPBACK
    host = origin.job.host
    return None if gloo_interface() or host is None else address_towards(host)
