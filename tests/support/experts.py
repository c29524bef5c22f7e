"""`grouped_mm` in float64, so that mixtures of experts can be compared exactly."""

from functools import cache

import torch


@cache
def allow_float64():
    """Torch's kernel refuses float64. This one replaces it, so call this only in a replica."""

    def grouped_mm(left, right, offs, bias=None, out_dtype=None):
        cuts = offs[:-1].long()
        if right.ndim == 3:
            return torch.cat([*map(torch.mm, left.tensor_split(cuts), right)])
        return torch.stack([*map(torch.mm, left.tensor_split(cuts, 1), right.tensor_split(cuts))])

    library = torch.library.Library("aten", "IMPL")
    library.impl("_grouped_mm", grouped_mm, "CPU")
    return library
