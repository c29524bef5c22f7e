"""Flex attention's `BlockMask`."""

import copy
from dataclasses import dataclass
from typing import Any, final

from torch import Tensor

from shoal.whole.divisions.batch import RowRange
from shoal.whole.divisions.division import Division


@final
@dataclass(frozen=True)
class FlexMask(Division):
    """The kernel numbers a part's rows from 0, and the mask's function expects the batch's."""

    def take(self, whole: Any, part: RowRange) -> Any:
        own, mask_mod, start = copy.copy(whole), whole.mask_mod, part.rows.start
        for name, value in vars(whole).items():
            if isinstance(value, Tensor) and len(value) > 1:  # One row's blocks may serve for all.
                setattr(own, name, value[start : part.rows.stop])
        own.mask_mod = lambda row, head, query, key: mask_mod(row + start, head, query, key)
        return own
