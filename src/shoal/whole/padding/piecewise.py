"""Running a replica's rows of a padded batch in pieces, whose results are padded again."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, final

import numpy as np
import torch
from torch import Tensor, nn

from shoal import compat
from shoal.base.errors import ShoalError
from shoal.groups.calls import named
from shoal.whole import draws
from shoal.whole.arguments import leaves_of, unflatten
from shoal.whole.divisions.batch import on_device_of, ranges_of
from shoal.whole.divisions.padded import Padded, PaddedPiece
from shoal.whole.graphs import ancestors_among
from shoal.whole.padding.batch import PaddedBatch, Sequences, widen
from shoal.whole.padding.evidence import apart_from_rows
from shoal.whole.padding.pieces import CALL_ON_CPU, CALL_ON_GPU, pieces_of
from shoal.whole.padding.skipping import Skipping
from shoal.whole.plan import NO_TENSOR, Plan
from shoal.whole.site import Site
from shoal.whole.split.communicator import Sizes
from shoal.whole.split.operand import linear
from shoal.whole.split.storage import order_of
from shoal.whole.work import in_parts

_LARGE_TABLE = 1 << 18  # In elements.

_REACHED = (
    "A gradient has reached a position that `attention_mask` hides, which {} did not compute. "
    "Leave such positions out of the loss: give them the label -100, and with padding on the left "
    "give it to a causal model's first token too. Or pass `skip_padding=False`."
)
_UNFORESEEN = (
    "On some rows, {} drew other random numbers than in its trial. Pass `skip_padding=False`."
)


@final
class Piecewise:
    """One batch's. A module that `is_sharded` gets one piece, as each would gather its weights.

    In a model that `is_trained`, skipped positions notice a gradient even from a frozen module.
    """

    def __init__(
        self,
        site: Site,
        plan: Plan,
        batch: PaddedBatch,
        sizes: Sizes,
        skipping: Skipping,
        is_trained: bool,
        is_sharded: bool,
    ) -> None:
        self._site = site
        self._plan = plan
        self._batch = batch
        self._sizes = sizes
        self._skipping = skipping
        self._is_trained = is_trained and torch.is_grad_enabled()
        mask, own = batch.leaves[batch.masks[0]], ranges_of(sizes)[site.report.communicator.rank]
        self._own = slice(own.start, own.stop)
        longest_first = np.argsort(-batch.lengths()[self._own])
        a_call = np.inf if is_sharded else CALL_ON_CPU if mask.is_cpu else CALL_ON_GPU
        groups = pieces_of(own.start + longest_first, batch.spans, a_call)
        order, ranges = on_device_of(mask, longest_first), ranges_of((*map(len, groups),))
        self._pieces = [*map(partial(PaddedPiece, order), ranges, map(batch.windows, groups))]
        self._places = on_device_of(mask, longest_first.argsort())
        tokens = sum(len(p.rows) * (w.stop - w.start) for p in self._pieces for w in p.windows)
        self.fraction = tokens / (batch.rows * sum(spans.width for spans in batch.spans))
        self.sources: list[Tensor] = []

    def run(self, call: Any, inside: list[Any]) -> Any:
        batch, plan, results = self._batch, self._plan, []
        divisions = [*map(Padded, batch.row_axes, batch.sequences)]
        drawn = [deque[Tensor]() for _ in self._pieces]
        has_draws = plan.drawn_positions and not plan.has_own_stream
        with _sparse_tables(self._site.module) if len(self._pieces) > 1 else nullcontext():
            for number, piece in enumerate(self._pieces):
                taken = (each.take(x, piece) for each, x in zip(divisions, inside, strict=True))
                args, kwargs = unflatten(call, taken)
                with self._drawing(number, drawn) if has_draws else nullcontext():
                    results.append(self._site.forward(args, kwargs))

        columns = [leaves_of(result, given=()) for result in results]
        firsts, joined = columns[0], dict[int, Any]()
        for index, parts in enumerate(zip(*columns, strict=True)):
            if id(parts[0]) not in joined:
                joined[id(parts[0])] = self._join(index, parts)
        course = self._skipping.course
        course.first_node = course.first_node or compat.tracing.next_node_number()
        ancestors = ancestors_among([each for each in firsts if isinstance(each, Tensor)])
        self.sources = [joined[id(each)] for each in ancestors]
        return unflatten(results[0], map(joined.get, map(id, firsts)), given=())

    # ---- Results ----

    def _join(self, index: int, parts: Any) -> Any:
        axis, sequences = self._plan.outputs[index], self._plan.result_positions[index]
        if axis is None or axis == NO_TENSOR:
            return parts[0]
        widened = [
            widen(part, sequences, piece.windows, self._batch.spans)
            for part, piece in zip(parts, self._pieces, strict=True)
        ]
        own = torch.cat(widened, axis).index_select(axis, self._places)
        for along, mask in sequences.items():
            own = self._blank(own, axis, along, self._batch.spans[mask].skipped(self._own))
        return own

    def _blank(self, own: Tensor, row_axis: int, axis: int, skipped: Tensor) -> Tensor:
        """A piece is as wide as its longest row, so it has computed some skipped positions too."""
        shape = [size if a in (row_axis, axis) else 1 for a, size in enumerate(own.shape)]
        skipped = (skipped if row_axis < axis else skipped.T).reshape(shape).to(own.device)
        is_nan = self._skipping.filler == "nan" and own.is_floating_point()
        filler = own.new_full((), torch.nan if is_nan else 0)
        if self._skipping.filler == "noise":
            noise = torch.arange(own.numel(), device=own.device).sin() * 3
            filler = noise.view(own.shape).to(own.dtype)
        if self._is_trained and own.is_floating_point() and not own.requires_grad:
            own.requires_grad_()
        check = partial(_require_no_gradient, self._site, skipped)
        return linear(own, partial(torch.where, skipped, filler), check)

    # ---- Random numbers ----

    @contextmanager
    def _drawing(self, number: int, drawn: list[deque[Tensor]]) -> Iterator[None]:
        """The first piece's draws are made for all, so the generator passes each number once."""
        planned = iter(() if number else self._plan.drawn_positions)

        def fill(op: Any, blank: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            if (sequences := next(planned, None)) is not None:
                parts = self._draw_for_all(sequences, op, blank, *args, **kwargs)
                for waiting, part in zip(drawn, parts, strict=True):
                    waiting.append(part)
            if not drawn[number] or drawn[number][0].shape != blank.shape:
                raise ShoalError(_UNFORESEEN.format(self._site.name))
            return blank.copy_(drawn[number].popleft())

        with draws.diverted(fill), in_parts():
            yield

    def _draw_for_all(
        self, sequences: Sequences, op: Any, first: Tensor, *args: Any, **kwargs: Any
    ) -> list[Tensor]:
        """Draw this replica's padded rows as one process would, given the `first` piece's blank."""
        if not first.ndim:
            return [op(first, *args, **kwargs).clone()] * len(self._pieces)
        axis, order = next(each[1:] for each in self._plan.draws if each[0] == first.ndim)
        rank, rows = self._site.report.communicator.rank, len(self._pieces[0].rows)
        shape = [*apart_from_rows(first.shape, axis, rows)]
        for along, mask in sequences.items():
            shape[along] = self._batch.spans[mask].width
        shape[axis], a_row = self._sizes[rank], shape[axis + 1]
        # A mask is the same in any type, and attention's are large.
        is_mask = op is torch.ops.aten.bernoulli_.float and first.is_cpu
        own = first.new_empty(shape, dtype=torch.uint8 if is_mask else None).flatten(axis, axis + 1)
        sizes = tuple(size * a_row for size in self._sizes)
        where = draws.DrawnRows(axis, sizes, rank, order if rows == 1 else order_of(first))
        own, division = draws.fill(op, own, where, *args, **kwargs), Padded(axis, sequences)
        return [division.take(own.view(shape), p).flatten(axis, axis + 1) for p in self._pieces]


@contextmanager
def _sparse_tables(module: nn.Module) -> Iterator[None]:
    """Each piece would make a gradient as large as an embedding's table. In this block they make
    sparse ones, whose sum is made dense once."""
    tables: list[Any] = [*filter(_may_be_sparse, module.modules())]
    for table in tables:  # An attribute hides the parameter of that name.
        vars(table).update(sparse=True, weight=linear(table.weight, Tensor.detach, Tensor.to_dense))
    try:
        yield
    finally:
        for table in tables:
            table.sparse = False
            del vars(table)["weight"]


def _may_be_sparse(layer: nn.Module) -> bool:
    """Torch cannot add sparse tensors in float16, and on a GPU it would have the host wait."""
    if type(layer) is not nn.Embedding or layer.sparse or layer.scale_grad_by_freq:
        return False
    table = layer.weight
    is_trained_parameter = "weight" not in vars(layer) and table.requires_grad
    can_be_added = table.is_cpu and table.dtype is not torch.float16
    return is_trained_parameter and can_be_added and table.numel() >= _LARGE_TABLE


def _require_no_gradient(site: Site, skipped: Tensor, grad: Tensor) -> Tensor:
    # Under a `GradScaler`, an overflow times zero is no number. That step is going to be dropped.
    reached = torch.where(skipped, grad.detach(), 0).nan_to_num_(0, 0, 0).count_nonzero()
    call = named(f"the backward of {site.name}")
    if any(site.report.communicator.group.all_gather_bytes(call, b"!" if reached else b"")):
        raise ShoalError(_REACHED.format(site.name))
    return grad
