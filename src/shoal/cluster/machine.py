"""This machine's cores, and the processes on it."""

import math
import os
import socket
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import psutil


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that this process may keep busy, by its affinity and its cgroup's quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min([allowed or 1, *map(math.ceil, _cpu_quotas(root))]))


def _cpu_quotas(root: Path) -> list[float]:
    """The quota, in cores, of this process's cgroup and of each one above it that has one."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return []
    quotas = []
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if not controllers:
            mount, names = "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, names = "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):  # No limit is spelled "max" or -1.
                words = " ".join((root / mount / folder / name).read_text() for name in names)
                quota, period = map(int, words.split())
                if quota > 0:
                    quotas.append(quota / period)
    return quotas


def _pid_space() -> str:
    """Equal in two processes if a pid means the same to both, and `SHOAL_HOST` is the same."""
    from shoal.base import environment  # It loads torch, which `usable_cores` must not wait for.

    return f"{_pid_namespace()}/{environment.host()}"


@cache
def _pid_namespace() -> str:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return socket.gethostname()


class Process(NamedTuple):
    pid_space: str
    pid: int

    @classmethod
    def this(cls) -> "Process":
        return cls(_pid_space(), os.getpid())

    @property
    def is_visible(self) -> bool:
        return self.pid_space == _pid_space()

    def has_died(self) -> bool:
        """False also where that cannot be seen from here."""
        try:
            return self.is_visible and psutil.Process(self.pid).status() == psutil.STATUS_ZOMBIE
        except psutil.Error as error:
            return isinstance(error, psutil.NoSuchProcess)
