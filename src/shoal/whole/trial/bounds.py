"""Keeping a trial's indices in bounds, which a wrong guess at the rows may not.

A CPU raises then. A GPU fails an assertion, and is of no use to the process afterwards.
"""

from collections.abc import Sequence
from typing import Any

import torch

_ALONG_AN_AXIS = ("index_select", "index_add", "index_copy", "index_reduce", "gather", "scatter")


def require_in_bounds(op: Any, args: Sequence[Any]) -> None:
    """Raise `IndexError` if the operator would index its first argument beyond its ends."""
    name = op.overloadpacket.__name__.strip("_") if op.namespace == "aten" else ""
    bounds: list[tuple[Any, int, int]] = []  # Some numbers, the least allowed, and the first not.
    if name.startswith(_ALONG_AN_AXIS) and args[0].ndim:
        bounds.append((args[2], 0, args[0].shape[args[1]]))
    elif name in ("embedding_bag", "embedding_bag_forward_only"):  # The first offset must be 0.
        bounds += [(args[2], 0, len(args[1]) + 1), (args[2][:1], 0, 1)]
    elif name in ("index", "index_put"):
        sizes = iter(args[0].shape)
        for index in args[1]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            spanned = [next(sizes, 0) for _ in range(index.ndim if is_mask else 1)]
            bounds += [] if is_mask or index is None else [(index, -spanned[0], spanned[0])]
    if any(((numbers < least) | (numbers >= end)).any() for numbers, least, end in bounds):
        raise IndexError(f"an index of `{name}` is out of bounds")
