"""Which rows of a sharded tensor each replica holds, and the tensors that stand for them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from shoal.compat.sharding import is_shard

# What travels at once, among all replicas together. Nothing larger is ever gathered.
ROUND_BYTES = 16 << 20


class Form(NamedTuple):
    """A whole tensor, without its values."""

    dtype: torch.dtype
    shape: Sequence[int]

    @classmethod
    def of(cls, tensor: Tensor) -> "Form":
        return cls(tensor.dtype, tensor.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def rows(self, rank: int, size: int) -> range:
        """Those of one replica among `size`. As with `torch.chunk`, the last may have none."""
        each = -(-self.shape[0] // size)
        return range(self.shape[0])[rank * each : (rank + 1) * each]

    def byte_range(self, rank: int, size: int) -> range:
        """Where those rows lie among the whole tensor's bytes."""
        rows, width = self.rows(rank, size), math.prod(self.shape[1:]) * self.dtype.itemsize
        return range(rows.start * width, rows.stop * width)


def by_rows_or_whole(tensor: Any) -> Tensor:
    """A view of a shard, such as its transpose, has no rows of its own. That is a collective."""
    is_otherwise = is_shard(tensor) and not tensor.fills_memory
    return cast(Tensor, tensor.detach().full_tensor() if is_otherwise else tensor)


def as_shard(rows: Tensor, shape: Sequence[int], like: Any) -> Tensor:
    """This replica's `rows` of a tensor of `shape`, on the device of the shard `like`."""
    return cast(Tensor, like.with_rows(rows.to(like.device), shape))
