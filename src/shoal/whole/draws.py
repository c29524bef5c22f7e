"""Drawing this replica's rows of the very numbers that one process would draw.

The generator then ends where that process's would, so later shuffles are the same too. Torch makes
nearly every random tensor by filling an empty one, so only the operators that fill are replaced.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from shoal import compat
from shoal.base.errors import ShoalError
from shoal.state.streams import Streams
from shoal.whole.split.communicator import Sizes
from shoal.whole.split.storage import Order, dense_strides, order_of

try:
    from shoal.whole import _twister

    HAS_KERNEL = True
except ImportError:
    HAS_KERNEL = False

# Each takes as many numbers from the generator whatever the tensor or its other arguments hold.
FILLS = ("bernoulli", "uniform", "normal", "exponential", "random", "cauchy", "log_normal")
# These make an empty tensor, and fill it with one of those.
FILLERS = (
    *("rand", "randn", "randint", "rand_like", "randn_like", "randint_like"),
    *("bernoulli", "native_dropout"),
)

_BERNOULLI = torch.ops.aten.bernoulli_.float
_STATE_BYTES = 5056  # Of the generator whose layout the kernel knows.
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # By their bytes.


class DrawnRows(NamedTuple):
    """Where a replica's tensor lies in the whole batch's."""

    axis: int
    sizes: Sizes
    rank: int
    order: Order  # Of the whole in memory, which is the order of the draws.


def fill(op: Any, own: Tensor, part: DrawnRows, *args: Any, **kwargs: Any) -> Tensor:
    """Do to `own` what `op(whole, *args, **kwargs)` would do to those rows."""
    is_mask = op is _BERNOULLI and own.is_cpu and kwargs.get("generator") is None
    chance = (*args, kwargs.get("p", 0.5))[0]
    if is_mask and 0 <= chance <= 1 and not own.is_complex() and kernel_is_right():
        return _fill_by_skipping(own, part, chance)
    return _fill_plainly(op, own, part, *args, **kwargs)


def _fill_plainly(op: Any, own: Tensor, part: DrawnRows, *args: Any, **kwargs: Any) -> Tensor:
    """Draw the whole, and keep some rows."""
    shape = _whole_shape(own, part)
    whole = own.new_empty_strided(shape, dense_strides(shape, part.order))

    def rows(tensor: Tensor) -> Tensor:
        return tensor.narrow(part.axis, sum(part.sizes[: part.rank]), part.sizes[part.rank])

    if args and isinstance(chances := args[0], Tensor):  # The other rows' do not matter.
        args = (chances.new_zeros(shape),)
        rows(args[0]).copy_(chances.detach())
    return own.copy_(rows(op(whole, *args, **kwargs)))


def _fill_by_skipping(own: Tensor, part: DrawnRows, chance: float) -> Tensor:
    axis, sizes, rank, order = part
    shape, strides = _whole_shape(own, part), dense_strides(own.shape, order)
    if not prod(shape):
        return own
    out = own if own.stride() == strides else own.new_empty_strided(own.shape, strides)
    a_row = strides[axis]
    counts = sum(sizes[:rank]) * a_row, sizes[rank] * a_row, sum(sizes[rank + 1 :]) * a_row
    state, where = torch.get_rng_state(), (prod(shape) // sum(counts), *counts)
    _twister.bernoulli(
        state.data_ptr(), out.data_ptr(), where, chance, _one(own.dtype), own.itemsize
    )
    torch.set_rng_state(state)
    compat.mark_changed([out])
    return own if out is own else own.copy_(out)


def fractions(shape: torch.Size, before: int, after: int, generator: torch.Generator) -> Tensor:
    """Uniform doubles, between so many that are skipped. Only if `kernel_is_right()`."""
    out, state = torch.empty(shape, dtype=torch.float64, device="cpu"), generator.get_state()
    _twister.bernoulli(state.data_ptr(), out.data_ptr(), (1, before, out.numel(), after), 0, 0, 8)
    generator.set_state(state)
    return out


def _whole_shape(own: Tensor, part: DrawnRows) -> list[int]:
    return [sum(part.sizes) if axis == part.axis else n for axis, n in enumerate(own.shape)]


@cache
def _one(dtype: torch.dtype) -> int:
    with compat.tracing.without_modes():
        return int(torch.ones((), dtype=dtype, device="cpu").view(_INTEGERS[dtype.itemsize]))


@cache
def kernel_is_right() -> bool:
    """Other releases and builds of torch draw in other ways."""
    if not HAS_KERNEL or len(torch.get_rng_state()) != _STATE_BYTES:
        return False
    found, part = [], DrawnRows(1, (2, 3, 1), 1, None)
    for draw in partial(_fill_plainly, _BERNOULLI), _fill_by_skipping:
        with compat.tracing.without_modes(), Streams.of_torch().set_aside():
            torch.default_generator.manual_seed(0)
            mask = draw(torch.empty(2, 3, 99, device="cpu"), part, 0.7)
            found.append((mask, torch.get_rng_state()))
    return all(map(torch.equal, *found))


# ---- Inside a row-wise module ----

_handlers: list[Callable[..., Tensor]] = []  # The innermost last.


@contextmanager
def own_stream(device: torch.device, rank: int, is_sure: bool) -> Iterator[None]:
    """Where draws cannot be one process's: a stream for this replica, seeded by the shared one.

    That moves on if the block `is_sure` to draw on some replica, or else if it has drawn here.
    """
    streams = Streams.of_torch([device])
    with streams.set_aside() as shared:
        streams.seed(xxh3_64_intdigest(b"".join(shared.values())), rank)
        seeded = None if is_sure else streams.get_state()
        yield
        has_drawn = is_sure or streams.get_state() != seeded
    if has_drawn:
        torch.rand((), device=device)  # So that the next call's seed is another.


@contextmanager
def diverted(handler: Callable[..., Tensor]) -> Iterator[None]:
    """In this block, `handler(op, tensor, *args, **kwargs)` does every random fill."""
    _handlers.append(handler)
    try:
        with _diversion().entered():
            yield
    finally:
        _handlers.pop()


def as_one_process(
    draws: Sequence[tuple[int, int, Order]], sizes: Sizes, rank: int
) -> AbstractContextManager[None]:
    """Every draw in this block is for this replica's rows, and like one of a plan's `draws`."""
    by_ndim = {ndim: (axis, order) for ndim, axis, order in draws}
    return diverted(partial(_fill_own_rows, by_ndim, sizes, rank))


@cache
def _diversion() -> compat.dispatch.Diversion:
    def overloads(names: Iterable[str]) -> list[Any]:
        packets = [getattr(torch.ops.aten, name) for name in names]
        return [getattr(packet, overload) for packet in packets for overload in packet.overloads()]

    fills = overloads(f"{name}_" for name in FILLS)
    return compat.dispatch.Diversion(
        fills, overloads(FILLERS), lambda *args, **kwargs: _handlers[-1](*args, **kwargs)
    )


def _fill_own_rows(
    draws: dict[int, tuple[int, Order]],
    shares: Sizes,
    rank: int,
    op: Any,
    own: Tensor,
    /,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    axis, order = draws.get(own.ndim, (None, None))
    if axis is None or own.shape[axis] % shares[rank]:
        raise ShoalError(
            f"A module on {shares[rank]} rows drew random numbers of shape {tuple(own.shape)}, "
            "unlike in its trial. Put what turns that on in an attribute of the module."
        )
    sizes = tuple(share * own.shape[axis] // shares[rank] for share in shares)
    order = order if shares[rank] == 1 else order_of(own)
    return fill(op, own, DrawnRows(axis, sizes, rank, order), *args, **kwargs)
