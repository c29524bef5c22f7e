"""Shoal's collectives under existing DDP code: `torch.distributed.init_process_group("shoal")`.

Integer reductions that Gloo refuses are done in int64, and AVG divides towards zero. uint64 cannot
be reduced. A group's timeout, if left at torch's default, is `SHOAL_TIMEOUT`.
"""

import torch.distributed as dist

from shoal.backend.process_group import NAME, ShoalProcessGroup


def register() -> None:
    """Make the backend's name known to torch. No default changes.

    `import shoal` calls this. So does newer torch, through the `torch.distributed.backends` entry
    point, when a script that has not imported Shoal asks for the name.
    """
    dist.Backend.register_backend(NAME, ShoalProcessGroup, devices=["cpu", "cuda"])
