"""Telling a real difference between two tensors from rounding."""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from shoal import compat

Tensors = dict[str, Tensor]  # By name.
# A "weight" is one that the step's optimizer holds. Any other parameter counts as a buffer.
Kind = Literal["gradient", "weight", "buffer"]

# A difference is the script's own if two runs on one process differ by at least this much of it.
AS_LARGE = 0.25

_CHUNK = 1 << 20  # Elements that are widened to float64 at a time.


class Tolerance(NamedTuple):
    """Two tensors agree if their distance is within the sum of these two parts."""

    of_own_norm: float
    # Of the norm of all tensors of its kind. The gradient of a bias before BatchNorm is truly 0,
    # so all that there is of it is rounding, which is as large as its neighbours make it.
    of_total_norm: float


# By the coarsest type that a step computes in, coarsest first. TF32 has float16's precision.
_TOLERANCES = {
    "bfloat16": Tolerance(6e-2, 8e-3),
    "float16": Tolerance(1e-2, 1e-3),
    "float32": Tolerance(3e-3, 1e-5),
    "float64": Tolerance(1e-7, 1e-11),
}


def precision_of(dtype: torch.dtype) -> str:
    if not (dtype.is_floating_point or dtype.is_complex):
        return "float64"
    name = str(dtype.to_real()).removeprefix("torch.")
    return name if name in _TOLERANCES else "bfloat16"


def coarsest(*precisions: str) -> str:
    return next(name for name in _TOLERANCES if name in precisions)


def tolerance_for(kind: Kind, dtype: torch.dtype, precision: str) -> Tolerance:
    """What rounding explains in a tensor of this type, after a step in this precision."""
    if not (dtype.is_floating_point or dtype.is_complex):
        return Tolerance(0.0, 0.0)
    computed = _TOLERANCES[coarsest(precision, precision_of(dtype))]
    if kind != "weight":
        return computed
    # Both optimizers were given the very same gradients, so only their own rounding is left.
    eps = torch.finfo(dtype).eps
    return Tolerance(min(100 * eps, computed.of_own_norm), eps)


@dataclass(frozen=True)
class Difference:
    """How a tensor differs from the reference's, by more than rounding."""

    kind: Kind
    name: str
    size: float  # Their distance over the reference's norm.
    ratio: float | None = None  # Of it to the reference, if it is little more than a multiple.
    remark: str = ""  # Why there is no distance, if there is none.
    excess: float = math.inf  # Their distance over what is tolerated.


def own_part(tensor: Any) -> Tensor:
    """What this replica holds of it: all, or a shard's rows. Writing to the part changes it."""
    part: Tensor = tensor.detach().to_local() if compat.sharding.is_shard(tensor) else tensor
    return part


def norm(tensor: Tensor) -> float:
    """The Euclidean norm, which is not finite if any element is not."""
    values = tensor if tensor.layout is torch.strided else tensor.to_sparse().coalesce().values()
    return math.sqrt(sum(float(part.square().sum()) for part in map(_wide, _chunks(values))))


def compare(
    kind: Kind,
    name: str,
    found: Tensor,
    expected: Tensor,
    precision: str,
    total_norm: float,
    margin: float = 1.0,
) -> Difference | None:
    """None if they agree to `margin` of the tolerance.

    `total_norm` is that of all the expected tensors that are compared along with this one.
    """
    if found.shape != expected.shape:
        shapes = f"has shape {tuple(found.shape)}, not {tuple(expected.shape)}"
        return Difference(kind, name, math.inf, remark=shapes)
    sums = torch.zeros(4, dtype=torch.float64, device="cpu")
    for parts in zip(_chunks(found.to_dense()), _chunks(expected.to_dense()), strict=True):
        ours, theirs = map(_wide, parts)
        # A mask may hold the same infinities in both.
        counts = theirs.isfinite() | ~ours.isclose(theirs, equal_nan=True)
        ours, theirs = ours[counts], theirs[counts]
        error = ours - theirs
        sums += torch.stack([error @ error, theirs @ theirs, ours @ ours, ours @ theirs])
    squared_error, squared_expected, squared_found, product = sums.tolist()
    if not math.isfinite(squared_error):
        return Difference(kind, name, math.inf, remark="is not finite")

    distance, own_norm = math.sqrt(squared_error), math.sqrt(squared_expected)
    tolerance = tolerance_for(kind, expected.dtype, precision)
    tolerated = tolerance.of_own_norm * own_norm + tolerance.of_total_norm * total_norm
    if distance <= margin * tolerated:
        return None
    excess = distance / tolerated if tolerated else math.inf
    if not own_norm:
        return Difference(kind, name, math.inf, None, "is not zero, as one process's is", excess)
    is_multiple = product**2 > 0.98 * squared_expected * squared_found  # Within 8 degrees.
    ratio = product / squared_expected if is_multiple else None
    return Difference(kind, name, distance / own_norm, ratio, excess=excess)


def _chunks(tensor: Tensor) -> tuple[Tensor, ...]:
    return torch.split(tensor.detach().flatten(), _CHUNK)


def _wide(chunk: Tensor) -> Tensor:
    real = torch.view_as_real(chunk.resolve_conj()).flatten() if chunk.is_complex() else chunk
    return real.to("cpu", torch.float64)
