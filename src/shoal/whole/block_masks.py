"""Flex attention's `BlockMask`, as an argument of a row-wise module."""

import copy
from typing import Any

from torch import Tensor

FLEX = "torch.nn.attention.flex_attention"  # Only a script that uses it should pay to import it.


def is_block_mask(kind: type) -> bool:
    return kind.__name__ == "BlockMask" and kind.__module__ == FLEX


def rows_of_mask(mask: Any, start: int, rows: int) -> Any:
    """The mask for these rows of the batch, which the kernel will number from 0."""
    own, mask_mod = copy.copy(mask), mask.mask_mod
    for name, value in vars(mask).items():
        if isinstance(value, Tensor) and len(value) > 1:  # One row's blocks may serve for all.
            setattr(own, name, value[start : start + rows])
    own.mask_mod = lambda row, head, query, key: mask_mod(row + start, head, query, key)
    return own
