"""`shoal bench masks`."""

from functools import partial

import torch

from shoal import OneDeviceStrategy
from shoal.bench.options import Rounds, Seconds
from shoal.bench.report import Chart, Comparisons
from shoal.bench.timing import compare
from shoal.whole import draws

_SHARE = (4, 1 << 16)  # A replica's rows, and the elements of each.


def masks(rounds: Rounds = 15, seconds: Seconds = 0.05) -> Chart:
    """One replica's rows of one process's dropout mask, beside torch drawing just that many."""
    own, cases = torch.empty(_SHARE, device="cpu"), {}
    with OneDeviceStrategy("cpu") as strategy:
        for replicas in 2, 8, 16, 64:
            part = draws.Part(0, (len(own),) * replicas, 1, None)
            contenders = {
                "Shoal": partial(draws.fill, torch.ops.aten.bernoulli_.float, own, part, 0.9),
                "torch": partial(own.bernoulli_, 0.9),
            }
            cases[str(replicas)] = compare(strategy, contenders, rounds, seconds)
    return Comparisons(f"A mask of {own.numel():,} elements a replica", "replicas", cases).show()
