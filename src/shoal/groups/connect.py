"""Forming the group of a job's processes, on the best transport that works for all of them."""

from collections.abc import Sequence
from functools import partial

from shoal.base import environment
from shoal.cluster.addresses import (
    LOOPBACK,
    address_towards,
    gloo_interface,
    interface_address,
    shares_loopback,
)
from shoal.cluster.job import Job
from shoal.cluster.machine import Process
from shoal.cluster.rendezvous import job_store, seen_from_outside
from shoal.groups.bootstrap import Bootstrap, ClaimGpus
from shoal.groups.distributed import DistributedGroup
from shoal.groups.group import Group, GroupSpec, Origin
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
    overlaps = bootstrap.spans_hosts and not (bootstrap.on_gpus or bootstrap.is_staged)
    lanes = [_build(bootstrap, origin, f"lane {number}") for number in range(2 * overlaps)]
    group = _build(bootstrap, origin, "main", lanes)
    group.barrier()  # Nobody may exit, and take the store along, while others still read it.
    return group


def _build(bootstrap: Bootstrap, origin: Origin, name: str, lanes: Sequence[Group] = ()) -> Group:
    """A group of all the processes. `name` keeps its keys in the store apart from others'."""
    everyone = [[rank] for rank in range(len(bootstrap.processes))]
    local = [[rank] for rank in bootstrap.local_ranks]
    address = job_address(origin.job, origin.processes)
    host = listening_address(origin)

    def part(members: Sequence[Sequence[int]], transport: str = "gloo") -> GroupSpec:
        return bootstrap.spec(members, transport)._replace(is_lenient=name != "main")

    def whole(transport: str, reason: str) -> GroupSpec:
        return part(everyone, transport)._replace(reason=reason, origin=origin, lanes=lanes)

    def distributed(key: str, spec: GroupSpec, is_late: bool = False) -> Group:
        store = origin.store.within(f"{name}/{key}")
        return DistributedGroup(spec, store, host, address, is_late)

    if bootstrap.transport == "gloo":
        return distributed("all", whole("gloo", "it was asked for"))
    if bootstrap.on_gpus and bootstrap.transport == "auto":  # NCCL knows the topology best.
        return distributed("all", whole("gloo", "NCCL carries the GPUs' tensors"))
    region, parts, failure = bootstrap.map_memory()
    if len(parts) == 1:
        spec = whole("shm" if region else "gloo", "all processes are on one host")
        return bootstrap.shared_group(spec, region) if region else distributed("all", spec)
    if len(parts) == len(everyone):
        return distributed("all", whole("gloo", failure or "each host has one process"))

    inner = bootstrap.shared_group(part(local, "shm"), region) if region else alone(1)
    outer = distributed("leaders", part(parts)) if inner.rank == 0 else None
    spec = whole("shm+gloo", f"the processes are on {len(parts)} hosts")
    make_flat = partial(distributed, "all", part(everyone), is_late=True)
    return NestedGroup(spec, inner, outer, parts, make_flat)


def listening_address(origin: Origin) -> str:
    """Where this process listens for the job's others."""
    address = job_address(origin.job, origin.processes)
    return address or interface_address(gloo_interface() or None, origin.job.host) or LOOPBACK


def job_address(job: Job, processes: Sequence[Process]) -> str | None:
    """As `own_address`, but a job on one host stays on loopback even if an interface is named."""
    if all(process.is_visible and shares_loopback(process.pid) for process in processes):
        return LOOPBACK
    return own_address(job, one_machine=False)


def own_address(job: Job | None, one_machine: bool) -> str | None:
    """The address by which the job's other processes reach this one; None leaves it to torch."""
    if gloo_interface():
        return None
    if one_machine:
        return LOOPBACK
    return None if job is None or job.host is None else address_towards(job.host)
