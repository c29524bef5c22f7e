"""A call of a module on this replica's pieces of a padded batch, whose results are padded again."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple, final

import numpy as np
import torch
from torch import Tensor, nn

from shoal import compat
from shoal.base.errors import ShoalError
from shoal.data.splitting import share_sizes
from shoal.groups.calls import named
from shoal.whole import boundary, draws
from shoal.whole.arguments import leaves_of, map_once, unflatten
from shoal.whole.boundary import RowLayout
from shoal.whole.divisions.batch import Level, level_of_rows, on_device_of, shares_by_work
from shoal.whole.graphs import ancestors_among
from shoal.whole.padding import pieces
from shoal.whole.padding.batch import PaddedBatch, Sequences, Windows, cut, widen
from shoal.whole.padding.evidence import Inertness, apart_from_rows
from shoal.whole.plan import NO_TENSOR
from shoal.whole.site import Site
from shoal.whole.split.operand import linear
from shoal.whole.split.storage import copy_in_order, order_of
from shoal.whole.work import in_parts

_REACHED = (
    "A gradient has reached a position that `attention_mask` hides, which {} did not compute. "
    "Leave such positions out of the loss: give them the label -100, and with padding on the left "
    "give it to a causal model's first token too. Or pass `skip_padding=False`."
)
_WATCHED = (
    "A gradient was asked for with respect to a result of {}, from which it computes another. That "
    "cannot be followed while padding is skipped. Pass `skip_padding=False`."
)
_UNFORESEEN = (
    "On some rows, {} drew other random numbers than in its trial. Pass `skip_padding=False`."
)


# For skipped positions. The last two show whether anything depends on those.
Filler = Literal["zeros", "noise", "nan"]


@dataclass
class Course:
    """What has happened in a call of the model since it first skipped any padding."""

    cut: set[tuple[nn.Module, bool]] = field(default_factory=set)  # With whether on the left.
    called: set[nn.Module] = field(default_factory=set)
    first_node: int = 0  # Of autograd's graph, by its number.


class Filling(NamedTuple):
    """What becomes of the positions that are skipped."""

    filler: Filler
    is_trained: bool  # Whether they must notice a gradient, even from a frozen module.
    course: Course


class _Piece(NamedTuple):
    rows: Tensor  # Counted within this replica's share.
    windows: Windows


@final
class PiecewiseCall:
    """One batch's. A module that `is_sharded` gets one piece, as each would gather its weights."""

    def __init__(
        self, site: Site, batch: PaddedBatch, found: Inertness, filling: Filling, is_sharded: bool
    ) -> None:
        self._site = site
        self._batch = batch
        self._found = found
        self._filling = filling
        self._communicator = communicator = site.report.communicator
        mask = batch.leaves[batch.masks[0]]
        self._device = device = mask.device
        a_call: float = pieces.CALL_ON_CPU if device.type == "cpu" else pieces.CALL_ON_GPU
        lengths, unmasked = batch.lengths(), _unmasked_tokens(batch)
        if is_sharded:
            self._sizes, a_call = share_sizes(batch.rows, communicator.size), np.inf
        else:
            levels = level_of_rows(batch.rows), Level(lengths + unmasked)
            self._sizes = shares_by_work(levels, communicator.size, least=1)
        start = sum(self._sizes[: communicator.rank])
        self._own = own = slice(start, start + self._sizes[communicator.rank])
        groups = pieces.pieces_of(start + np.argsort(-lengths[own]), batch.spans, a_call)
        self._pieces = [
            _Piece(on_device_of(mask, np.array(rows) - start), batch.windows(rows))
            for rows in groups
        ]
        self._places = torch.cat([piece.rows for piece in self._pieces]).argsort()

    def run(self, call: Any, leaves: list[Any], may_gather: bool) -> Any:
        batch, context = self._batch, self._site.context
        inside = map_once(self._enter, batch.leaves, batch.row_axes)
        context.loop.on_rows(self._sizes[self._communicator.rank])
        tokens = sum(len(rows) * sum(w.stop - w.start for w in ws) for rows, ws in self._pieces)
        context.own_share = tokens / (batch.rows * sum(spans.width for spans in batch.spans))

        results, drawn = [], _Draws(self._site.name, self._found, self._draw_for_all_pieces)
        with self._drawing(drawn):
            for number, piece in enumerate(self._pieces):
                drawn.begin(number)
                taken = map(partial(_take, piece), inside, batch.row_axes, batch.sequences)
                results.append(self._site.forward(*unflatten(batch.call, taken)))

        columns = [leaves_of(result, given=()) for result in results]
        ancestors = {*map(id, ancestors_among([x for x in columns[0] if isinstance(x, Tensor)]))}
        watched: list[Tensor] = []
        outside: dict[int, Any] = {}
        for index, parts in enumerate(zip(*columns, strict=True)):
            if id(parts[0]) not in outside:
                to_watch = [] if id(parts[0]) in ancestors else watched
                outside[id(parts[0])] = self._leave(index, parts, may_gather, to_watch)
        course = self._filling.course
        course.first_node = course.first_node or compat.tracing.next_node_number()
        watched += [outside[key] for key in ancestors]
        return unflatten(results[0], map(outside.get, map(id, columns[0])), given=())

    # ---- Arguments and results ----

    def _enter(self, leaf: Any, axis: int | None) -> Any:
        if axis is not None:
            return boundary.enter(leaf, RowLayout(axis, self._sizes, self._communicator))
        if isinstance(leaf, Tensor):
            return boundary.enter_whole(boundary.as_plain(leaf), self._communicator)
        return leaf

    def _leave(self, index: int, parts: Any, may_gather: bool, watched: list[Tensor]) -> Any:
        plan, sequences = self._found.plan, self._found.outputs[index]
        if (axis := plan.outputs[index]) is None or axis == NO_TENSOR:
            return parts[0]
        widened = [
            widen(part, sequences, piece.windows, self._batch.spans)
            for part, piece in zip(parts, self._pieces, strict=True)
        ]
        own = torch.cat(widened, axis).index_select(axis, self._places)
        for along, mask in sequences.items():
            own = self._blank(own, axis, along, self._batch.spans[mask].skipped(self._own))
        elements = own.numel() // own.shape[axis] * self._batch.rows
        gathers = may_gather and elements <= boundary.SMALL
        self._site.report.split_bytes += 0 if gathers else elements * own.itemsize
        layout = RowLayout(axis, self._sizes, self._communicator, plan.result_orders[index])
        return boundary.leave(own, layout, gathers, partial(_observe, self._site, watched))

    def _blank(self, own: Tensor, row_axis: int, axis: int, skipped: Tensor) -> Tensor:
        """A piece is as wide as its longest row, so it has computed some skipped positions too."""
        shape = [size if a in (row_axis, axis) else 1 for a, size in enumerate(own.shape)]
        skipped = (skipped if row_axis < axis else skipped.T).reshape(shape).to(own.device)
        is_nan = self._filling.filler == "nan" and own.is_floating_point()
        filler = own.new_full((), torch.nan if is_nan else 0)
        if self._filling.filler == "noise":
            noise = torch.arange(own.numel(), device=own.device).sin() * 3
            filler = noise.view(own.shape).to(own.dtype)
        if self._filling.is_trained and own.is_floating_point() and not own.requires_grad:
            own.requires_grad_()
        check = partial(_require_no_gradient, self._site, skipped)
        return linear(own, partial(torch.where, skipped, filler), check)

    # ---- Random numbers ----

    def _drawing(self, drawn: "_Draws") -> AbstractContextManager[Any]:
        if self._found.plan.has_own_stream:
            self._site.report.draws_apart = True
            return draws.own_stream(self._device, self._communicator.rank, is_sure=True)
        return drawn.diverted() if self._found.draws else nullcontext()

    def _draw_for_all_pieces(
        self, sequences: Sequences, op: Any, first: Tensor, *args: Any, **kwargs: Any
    ) -> list[Tensor]:
        """Draw this replica's padded rows as one process would, given the `first` piece's blank."""
        if not first.ndim:
            return [op(first, *args, **kwargs).clone()] * len(self._pieces)
        axis, order = next(each[1:] for each in self._found.plan.draws if each[0] == first.ndim)
        rank, rows = self._communicator.rank, len(self._pieces[0].rows)
        shape = [*apart_from_rows(first.shape, axis, rows)]
        for along, mask in sequences.items():
            shape[along] = self._batch.spans[mask].width
        shape[axis], a_row = self._sizes[rank], shape[axis + 1]
        # A mask is the same in any type, and attention's are large.
        is_mask = op is torch.ops.aten.bernoulli_.float and first.is_cpu
        own = first.new_empty(shape, dtype=torch.uint8 if is_mask else None).flatten(axis, axis + 1)
        sizes = tuple(size * a_row for size in self._sizes)
        where = draws.DrawnRows(axis, sizes, rank, order if rows == 1 else order_of(first))
        own = draws.fill(op, own, where, *args, **kwargs).view(shape)
        return [
            cut(own, sequences, windows)
            .index_select(axis, rows.to(own.device))
            .flatten(axis, axis + 1)
            for rows, windows in self._pieces
        ]


@final
class _Draws:
    """The first piece's draws are made for all, so the generator passes over each number once."""

    def __init__(self, name: str, found: Inertness, draw: Callable[..., list[Tensor]]) -> None:
        self._name = name
        self._sequences = found.draws
        self._draw = draw
        self._drawn: list[list[Any]] = []  # By draw, and then by piece.
        self._piece = self._count = 0

    def begin(self, piece: int) -> None:
        self._piece, self._count = piece, 0

    @contextmanager
    def diverted(self) -> Iterator[None]:
        with draws.diverted(self._fill), in_parts():
            yield

    def _fill(self, op: Any, blank: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not self._piece and self._count < len(self._sequences):
            self._drawn.append(self._draw(self._sequences[self._count], op, blank, *args, **kwargs))
        parts = self._drawn[self._count] if self._count < len(self._drawn) else None
        if parts is None or parts[self._piece].shape != blank.shape:
            raise ShoalError(_UNFORESEEN.format(self._name))
        part, parts[self._piece] = parts[self._piece], None
        self._count += 1
        return blank.copy_(part)


def _take(piece: _Piece, leaf: Any, row_axis: int | None, sequences: Sequences) -> Any:
    if not sequences and row_axis is None:
        return leaf
    part = cut(leaf, sequences, piece.windows)
    if row_axis is not None:
        part = part.index_select(row_axis, piece.rows.to(part.device))
    return copy_in_order(part, order) if (order := order_of(leaf)) else part


def _unmasked_tokens(batch: PaddedBatch) -> int:
    """Those of a row that no mask covers, such as a decoder's that is given only the encoder's."""
    tensors = zip(batch.leaves, batch.row_axes, batch.sequences, strict=True)
    return sum(x.shape[1] for x, axis, found in tensors if axis == 0 and x.ndim == 2 and not found)


def _observe(site: Site, watched: list[Tensor], grad: Tensor) -> None:
    if any(map(compat.tracing.is_gradient_watched, watched)):
        raise ShoalError(_WATCHED.format(site.name))
    watched.clear()
    site.observer(grad)


def _require_no_gradient(site: Site, skipped: Tensor, grad: Tensor) -> Tensor:
    # Under a `GradScaler`, an overflow times zero is no number. That step is going to be dropped.
    reached = torch.where(skipped, grad.detach(), 0).nan_to_num_(0, 0, 0).count_nonzero()
    call = named(f"the backward of {site.name}")
    if any(site.report.communicator.group.all_gather_bytes(call, b"!" if reached else b"")):
        raise ShoalError(_REACHED.format(site.name))
    return grad
