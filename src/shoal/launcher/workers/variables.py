"""The variables that tell each of a launcher's processes its place in the job."""

import json
import os
import socket
import sys

from shoal.cluster.addresses import LOOPBACK, join_address, loopback_interface
from shoal.launcher.hosts.membership import Placement
from shoal.launcher.options import LaunchOptions


def job_variables(
    options: LaunchOptions, placement: Placement, users: dict[str, str]
) -> dict[str, object]:
    """The user's variables, over our defaults and under those that describe the job."""
    defaults: dict[str, object] = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": 1}
    fixed: dict[str, object] = {
        "SHOAL_TIMEOUT": options.timeout_seconds,
        "SHOAL_GRACE": options.grace_seconds,
        "SHOAL_GENERATION_KEY": placement.roster.key(placement.secret).hex(),
        "SHOAL_RUN": "1" * options.is_shoal_run,
        "SHOAL_MAX_LOST": options.max_lost,
        "SHOAL_LAUNCHER_REPORTS_LOST": 1,
    }
    if options.spans_hosts:
        fixed["SHOAL_HOST"] = options.hosts[options.host_rank].name
    else:  # The secret of the user's file stays out of the environment, which gets logged.
        fixed["SHOAL_SECRET"] = os.fsdecode(placement.secret)
        defaults["GLOO_SOCKET_IFNAME"] = loopback_interface()  # For the user's process group.
    if options.interface:
        fixed["GLOO_SOCKET_IFNAME"] = options.interface
        fixed["NCCL_SOCKET_IFNAME"] = f"={options.interface}"  # Without "=" it is a prefix.
    return {**defaults, **users, **fixed}


def torchrun_variables(
    options: LaunchOptions, placement: Placement, rank: int
) -> dict[str, object]:
    roster, ranks = placement.roster, placement.ranks
    return {
        "RANK": rank,
        "WORLD_SIZE": placement.world_size,
        "LOCAL_RANK": rank - ranks.start,
        "LOCAL_WORLD_SIZE": len(ranks),
        "GROUP_RANK": roster.hosts.index(options.host_rank),
        "GROUP_WORLD_SIZE": len(roster.hosts),
        "ROLE_NAME": "default",
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": placement.world_size,
        "MASTER_ADDR": placement.store_address,
        "MASTER_PORT": roster.port,
        "TORCHELASTIC_RUN_ID": roster.run_id,
        "TORCHELASTIC_RESTART_COUNT": roster.restarts,
        "TORCHELASTIC_MAX_RESTARTS": options.max_restarts,
        "TORCHELASTIC_USE_AGENT_STORE": True,
    }


class LocalCluster:
    """The cluster that `--ps` makes up: workers and `ps` tasks on free loopback ports."""

    def __init__(self, workers: int, ps: int) -> None:
        self._reservations = [socket.socket() for _ in range(workers + ps)]
        for reservation in self._reservations:
            reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reservation.bind((LOOPBACK, 0))
        addresses = [join_address(*each.getsockname()) for each in self._reservations]
        self._jobs = {"worker": addresses[:workers], "ps": addresses[workers:]}
        # A task takes seconds to start, in which its port could go to another. Only Linux lets it
        # listen on one that we still hold.
        if sys.platform != "linux":
            self.close()

    def tf_config(self, job: str, index: int) -> str:
        return json.dumps({"cluster": self._jobs, "task": {"type": job, "index": index}})

    def close(self) -> None:
        for reservation in self._reservations:
            reservation.close()
