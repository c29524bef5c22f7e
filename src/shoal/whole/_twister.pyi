def bernoulli(
    state: int, out: int, part: tuple[int, int, int, int], chance: float, one: int, width: int, /
) -> None:
    """Write a part of a mask to the address `out`, and move the generator's `state` past all of it.

    `part` is the number of blocks, and of the elements before, in and after the part in each. An
    element has `width` bytes, which are those of `one` with this `chance`, and otherwise zero.
    If `one` is 0, the elements are the draws themselves: doubles from 0 to 1.
    """
