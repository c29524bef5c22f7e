"""Gloo's process group, for jobs that torchrun's variables do not describe."""

import torch.distributed as dist

from shoal import Strategy
from shoal.cluster.addresses import LOOPBACK
from shoal.cluster.rendezvous import serve_store


def join_on_one_host(strategy: Strategy) -> None:
    """Make the strategy's replicas torch's default group, however they were started."""
    served = serve_store(LOOPBACK, 0) if strategy.is_chief else None
    port = strategy.broadcast(served.port if served else 0)
    store = served or dist.TCPStore(LOOPBACK, port)
    rank, size = strategy.replica_id, strategy.num_replicas
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
