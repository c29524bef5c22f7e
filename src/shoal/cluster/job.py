"""This process's place in a job, read from torch.distributed or from torchrun's variables."""

import os
from dataclasses import dataclass

import torch.distributed as dist

_REQUIRED = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


@dataclass(frozen=True)
class Job:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    host: str | None = None  # Where the job's store listens. None: use torch.distributed's.
    port: int = 0


def find_job() -> Job:
    """The job that this process was started in; a job of one if nothing says otherwise."""
    if dist.is_available() and dist.is_initialized():
        rank = dist.get_rank()
        return Job(rank, dist.get_world_size(), _number("LOCAL_RANK", rank))
    if not os.environ.get("RANK") and not os.environ.get("WORLD_SIZE"):
        return Job()
    rank, size = _number("RANK", 0), _number("WORLD_SIZE", 0)
    if (rank, size) == (0, 1):
        return Job()
    if unset := [name for name in _REQUIRED if not os.environ.get(name)]:
        raise ValueError(
            f"The environment describes only part of a job: it lacks {', '.join(unset)}. Start "
            "with `shoal run` or `torchrun`, or unset RANK and WORLD_SIZE to train alone."
        )
    if rank >= size:
        raise ValueError(f"RANK is {rank}, but must be less than WORLD_SIZE, which is {size}.")
    port = _number("MASTER_PORT", 0)
    if not 0 < port < 2**16:
        raise ValueError(f"MASTER_PORT must be from 1 to 65535, not {port}.")
    return Job(rank, size, _number("LOCAL_RANK", rank), os.environ["MASTER_ADDR"], port)


def _number(name: str, default: int) -> int:
    text = os.environ.get(name, "").strip()
    if text and not text.isdecimal():
        raise ValueError(f"{name} must be a whole number, 0 or more, not {text!r}.")
    return int(text) if text else default
