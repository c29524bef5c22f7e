"""The cluster that `--ps` makes up on one host."""

import json
import socket
import sys

from shoal.cluster.addresses import LOOPBACK, join_address


class LocalCluster:
    """Workers and `ps` tasks on free loopback ports."""

    def __init__(self, workers: int, ps: int) -> None:
        self._reservations = [_reserve_port() for _ in range(workers + ps)]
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


def _reserve_port() -> socket.socket:
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind((LOOPBACK, 0))
    return reservation
