"""A call's arguments as a padded batch: where their sequences lie, and how long each row is."""

import inspect
from collections.abc import Hashable, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple, final

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.whole.arguments import describe_leaf, flatten_call, leaves_of
from shoal.whole.boundary import as_plain

MASK, POSITIONS = "attention_mask", "position_ids"

_LEAST_POSITIONS = 2  # An axis of length 1 may be squeezed or broadcast.

Windows = Sequence[slice]  # Some positions of each mask.
Sequences = dict[int, int]  # For each axis of a tensor that has positions, which mask's they are.


class Spans(NamedTuple):
    """The positions that must be computed in each row of one mask."""

    width: int
    starts: np.ndarray
    stops: np.ndarray
    shown: np.ndarray  # The mask itself. It may hide positions inside a span too.

    @classmethod
    def of(cls, mask: Tensor, needed: Sequence[Tensor]) -> "Spans":
        kept = shown = (as_plain(mask).detach() != 0).cpu().numpy()
        for each in needed:
            kept = kept | each.cpu().numpy() if each.shape == mask.shape else kept
        width = kept.shape[1]  # A row that is all hidden keeps all its positions.
        starts, stops = kept.argmax(1), width - kept[:, ::-1].argmax(1)
        starts = starts.clip(max=width - _LEAST_POSITIONS)
        return cls(width, starts, np.maximum(stops, starts + _LEAST_POSITIONS), shown)

    def window(self, rows: Sequence[int]) -> slice:
        return slice(int(self.starts[rows].min()), int(self.stops[rows].max()))

    def skipped(self, rows: slice) -> Tensor:
        positions = np.arange(self.width)
        is_outside = (positions < self.starts[rows, None]) | (positions >= self.stops[rows, None])
        return torch.from_numpy(is_outside)

    def kinds(self) -> np.ndarray:
        """For each row, what may decide whether cutting it changes a result."""
        rows = np.arange(len(self.starts))
        is_cut = self.starts > 0, self.stops < self.width
        ends_are_shown = self.shown[rows, self.starts] & self.shown[rows, self.stops - 1]
        has_holes = self.shown.sum(1) < self.stops - self.starts
        return np.stack([*is_cut, ends_are_shown, has_holes], 1)


@final
class PaddedBatch:
    """Tensors are matched with masks by their names and shapes. A trial then tests the match.

    `needed` has positions that are to be computed even if a mask of that shape hides them.
    """

    def __init__(self, forward: Any, call: Any, needed: Sequence[Tensor] = ()) -> None:
        self.call = args, kwargs = call
        self._forward = forward
        self._needed = needed
        self._containers, self.leaves = flatten_call(args, kwargs)
        by_position = [*parameters_of(forward), *[""] * len(args)]
        arguments = *zip(by_position, args, strict=False), *kwargs.items()
        self.names = [name for name, value in arguments for _ in leaves_of(value)]
        self.names += [""] * (len(self.leaves) - len(self.names))  # For what its objects hold.
        self.masks = [
            index
            for index, (name, leaf) in enumerate(zip(self.names, self.leaves, strict=True))
            if name.endswith(MASK) and isinstance(leaf, Tensor) and leaf.ndim == 2
            if leaf.shape[1] > _LEAST_POSITIONS
        ]
        self.rows = len(self.leaves[self.masks[0]]) if self.masks else 0
        self.row_axes = tuple(
            0 if isinstance(leaf, Tensor) and leaf.shape[:1] == (self.rows,) else None
            for leaf in self.leaves
        )

    @cached_property
    def spans(self) -> list[Spans]:
        """Every replica asks for these, since a mask may be split."""
        return [Spans.of(self.leaves[index], self._needed) for index in self.masks]

    @cached_property
    def sequences(self) -> list[Sequences]:
        return [*map(self._find_sequence, self.names, self.leaves)]

    def outline(self) -> Hashable:
        """All about the arguments that a verdict rests on, which their lengths are not."""
        described = [
            (leaf.ndim, leaf.dtype, leaf.requires_grad, *sequence.items())
            if isinstance(leaf, Tensor)
            else describe_leaf(leaf)
            for leaf, sequence in zip(self.leaves, self.sequences, strict=True)
        ]
        return self._containers, self.row_axes, *described

    def cut_rows(self) -> dict[bytes, int]:
        """The rows to try, by kind. Of each kind of row that has padding, that is the shortest."""
        kinds = np.concatenate([spans.kinds() for spans in self.spans], 1)
        lengths, width = self.lengths(), sum(spans.width for spans in self.spans)
        longest_first = np.argsort(-lengths, kind="stable").tolist()
        found = {kinds[row].tobytes(): row for row in longest_first if lengths[row] < width}
        # A cut on the left moves a row among any blocks of positions, which only a long row shows.
        for row in [row for row in longest_first if any(x.starts[row] for x in self.spans)][:1]:
            found[b"moved, of %d bits" % int(lengths[row]).bit_length()] = row
        return found

    def lengths(self) -> np.ndarray:
        return np.sum([spans.stops - spans.starts for spans in self.spans], 0)  # type: ignore[no-any-return]

    def windows(self, rows: Sequence[int]) -> Windows:
        return [spans.window(rows) for spans in self.spans]

    def with_positions(self) -> "PaddedBatch | None":
        """The call with its positions' numbers, if a cut on the left would shift them."""
        (args, kwargs), names = self.call, [self.names[index] for index in self.masks]
        may_add = POSITIONS in parameters_of(self._forward)[len(args) :] and MASK in names
        if not may_add or kwargs.get(POSITIONS) is not None:
            return None
        if not (spans := self.spans[names.index(MASK)]).starts.any():
            return None
        positions = torch.arange(spans.width, device=self.leaves[self.masks[0]].device)
        numbered = PaddedBatch(self._forward, (args, kwargs | {POSITIONS: positions[None]}))
        numbered.spans = self.spans
        return numbered

    def _find_sequence(self, name: str, leaf: Any) -> Sequences:
        """`encoder_hidden_states` goes with `encoder_attention_mask`, if there is one."""
        if not isinstance(leaf, Tensor) or not leaf.ndim:
            return {}
        axis = min(leaf.ndim - 1, 1)
        if (leaf.shape[0] in (1, self.rows)) != bool(axis):
            return {}
        prefixes = {
            self.names[index].removesuffix(MASK): number
            for number, index in enumerate(self.masks)
            if self.leaves[index].shape[1] == leaf.shape[axis]
        }
        fitting = [prefix for prefix in prefixes if name.startswith(prefix)]
        return {axis: prefixes[max(fitting, key=len)]} if fitting else {}


def cut(tensor: Tensor, sequences: Sequences, windows: Windows) -> Tensor:
    """A view of those positions."""
    for axis, mask in sequences.items():
        tensor = tensor.narrow(axis, windows[mask].start, windows[mask].stop - windows[mask].start)
    return tensor


def widen(tensor: Tensor, sequences: Sequences, windows: Windows, spans: list[Spans]) -> Tensor:
    """The reverse of `cut`, with zeros for what that left out."""
    for axis, mask in sequences.items():
        widths = windows[mask].start, spans[mask].width - windows[mask].stop
        tensor = F.pad(tensor, (0, 0) * (tensor.ndim - 1 - axis) + widths)
    return tensor


@cache
def parameters_of(forward: Any) -> tuple[str, ...]:
    """The names of a `forward`'s parameters, after `self`."""
    return tuple(inspect.signature(forward).parameters)[1:] if inspect.isfunction(forward) else ()
