"""BatchNorm's kernel for CPUs. It trusts its caller, `cpu.py`, for every size and dtype.

A `form` describes `x`, `grad` and `out`: their type's number, then rows, channels and plane as in
kernel/passes.h, and the threads to use. `table` and `sums` are float64, and are what replicas
exchange. All other tensors have a value a channel, in float64 if `x` is and otherwise in float32.
"""

from torch import Tensor

_Form = tuple[int, int, int, int, int]

def own_statistics(
    form: _Form, x: Tensor, table: Tensor, rank: int, size: int, is_counted: bool, /
) -> None:
    """Zero `table`. If `x` is counted, put its count, means and variances in row `rank`."""

def normalise(
    form: _Form,
    x: Tensor,
    table: Tensor,
    size: int,
    weight: Tensor | None,
    bias: Tensor | None,
    running: tuple[Tensor, Tensor] | tuple[None, None],
    momentum: float,
    eps: float,
    out: Tensor,
    mean: Tensor,
    invstd: Tensor,
    /,
) -> int:
    """Fill the last three, and return the table's count. `running` moves if that is over 1."""

def own_gradients(
    form: _Form,
    x: Tensor,
    grad: Tensor,
    weight: Tensor | None,
    mean: Tensor,
    invstd: Tensor,
    sums: Tensor,
    grad_weight: Tensor,
    grad_bias: Tensor,
    /,
) -> None:
    """Fill the last three. The two rows of `sums` are the gradients of `mean` and `invstd`."""

def input_gradient(
    form: _Form,
    x: Tensor,
    grad: Tensor,
    weight: Tensor | None,
    mean: Tensor,
    invstd: Tensor,
    sums: Tensor,
    influence: float,
    out: Tensor,
    /,
) -> None:
    """Fill `out`, given all replicas' `sums`. `influence` is one value's part in a mean."""
