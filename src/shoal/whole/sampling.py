"""`multinomial` on this replica's rows, with the very tokens that one process would draw."""

from functools import cache

import torch
from torch import Tensor

from shoal import compat
from shoal.whole import draws


def sample(
    own: Tensor,
    before: int,
    after: int,
    count: int,
    replaces: bool,
    generator: torch.Generator | None,
) -> Tensor:
    """`own` has the chances of the rows that come between so many others `before` and `after`."""
    if own.is_cpu and _skipping_is_right(own.dtype):
        return _by_skipping(
            own, before, after, count, replaces, generator or torch.default_generator
        )
    return _plainly(own, before, after, count, replaces, generator)


def _plainly(
    own: Tensor,
    before: int,
    after: int,
    count: int,
    replaces: bool,
    generator: torch.Generator | None,
) -> Tensor:
    """The draws do not depend on the chances, so ones stand in for the other rows."""
    whole = torch.constant_pad_nd(own, (0, 0, before, after), 1)
    return whole.multinomial(count, replaces, generator=generator).narrow(0, before, len(own))


def _by_skipping(
    own: Tensor, before: int, after: int, count: int, replaces: bool, generator: torch.Generator
) -> Tensor:
    # Torch draws a number for each sample; or else one for each category, and the best of them win.
    a_row = count if replaces and count > 1 else own.shape[1]
    draws.skip(before * a_row, generator)
    tokens = own.multinomial(count, replaces, generator=generator)
    draws.skip(after * a_row, generator)
    return tokens


@cache
def _skipping_is_right(dtype: torch.dtype) -> bool:
    """Other releases and builds of torch draw in other ways."""

    def agrees(count: int, replaces: bool) -> bool:
        found, chances = [], torch.ones(3, 99, dtype=dtype, device="cpu")
        for draw in _plainly, _by_skipping:
            generator = torch.Generator().manual_seed(0)
            found.append((draw(chances, 2, 1, count, replaces, generator), generator.get_state()))
        return all(map(torch.equal, *found))

    with compat.tracing.without_modes():
        return draws.kernel_is_right() and all(map(agrees, (1, 1, 3, 3), (False, True) * 2))
