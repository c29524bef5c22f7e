"""The table that says which of a model's gradients are the whole batch's, and which are local.

The user may set, clip or zero `.grad` at any time, and torch has no hook for that. So the table
notes each gradient's identity and version counter, and finds edits by looking again.
"""

import weakref
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge

from shoal import compat
from shoal.base.errors import ShoalError
from shoal.compat.sharding import is_sharded
from shoal.data.shares import Shares
from shoal.groups.group import Route

# A gradient's state takes one byte: one of these, and above it the number of sparse dimensions.
ABSENT = 0  # `.grad` is None.
REDUCED = 1  # Averaged over replicas, and untouched since.
PENDING = 2  # Holds weighted contributions that are not averaged yet.
EDITED = 3  # Set or changed by the user: it may be the whole batch's, or local and unweighted.
STATE_BITS = 2
STATE_MASK = (1 << STATE_BITS) - 1

_UNKNOWN = 0
_IS_EDITED = bytes(state & STATE_MASK == EDITED for state in range(256))  # For `bytes.translate`.


class Selection(NamedTuple):
    """Some rows of a table."""

    table: "GradientTable"
    rows: list[int]

    @property
    def parameters(self) -> list[Tensor]:
        return list(map(self.table.parameters.__getitem__, self.rows))


class GradientTable:
    """One row for each parameter of a model, stored by column.

    Rows are only ever added, so a table's `number` and a row mean the same on every replica.
    """

    def __init__(self, number: int, model: nn.Module, loss_is_summed: bool, route: Route) -> None:
        self.number = number
        self.model = weakref.ref(model)
        self.loss_is_summed = loss_is_summed
        self.route = route
        self.has_optimizer = False
        self.has_shards = any(map(is_sharded, model.parameters()))  # Those have no rows.
        self.has_local_statistics = False  # In BatchNorm layers, by the user's choice.
        self.updates = 0  # These two are the audit's.
        self.has_had_a_graph = False  # In `.grad`, as after `backward(create_graph=True)`.
        # Set if gradients need no weighting, as in the whole-batch loop. They pass through it.
        self.receive: Callable[[Tensor], Tensor] | None = None
        self.names: list[str] = []
        self.parameters: list[Tensor] = []
        self.pending = bytearray()  # Whether a backward has added to it since it was averaged.
        self.row_of: dict[int, int] = {}  # By the parameter's `id`.
        # Rows whose parameter a later model shares, and that model's table, which tracks it now.
        self.ceded: dict[int, GradientTable] = {}
        self._nodes: list[Node] = []  # The accumulators. Their hooks last only as long as they do.
        self._forms: list[object] = []  # The shape and dtype that each accumulator was made for.
        self._hooks: list[Sequence[compat.hooks.Handle]] = []
        # The gradient when we last looked, and its state then, which holds unless it has changed.
        self._seen: list[Callable[[], Tensor | None]] = []
        self._versions: list[int] = []
        self._known = bytearray()

    @property
    def is_weighted(self) -> bool:
        """Whether each replica's gradient counts by its part in the batch."""
        return not self.loss_is_summed and self.receive is None

    # ---- Rows ----

    def add(self, name: str, parameter: Tensor, hook: "HookInstaller") -> int:
        row = self.row_of[id(parameter)] = len(self.parameters)
        self.names.append(name)
        self.parameters.append(parameter)
        self._nodes.append(accumulator(parameter))
        self._hooks.append(hook(self, row, self._nodes[row]))
        self._forms.append((parameter.shape, parameter.dtype))
        self._seen.append(lambda: None)
        for column in (self.pending, self._known, self._versions):
            column.append(0)
        return row

    def rehook(self, row: int, hook: "HookInstaller") -> bool:
        """Follow a parameter that was converted or resized in place. Returns whether it was."""
        parameter = self.parameters[row]
        is_changed = self._forms[row] != (parameter.shape, parameter.dtype)
        if is_changed or accumulator(parameter) is not self._nodes[row]:
            compat.hooks.remove_all(self._hooks[row])
            del self._nodes[row]  # Torch makes a new one only once the old is gone.
            self._nodes.insert(row, accumulator(parameter))
            self._hooks[row] = hook(self, row, self._nodes[row])
            self._forms[row] = parameter.shape, parameter.dtype
        return is_changed

    def cede(self, row: int, heir: "GradientTable") -> None:
        """Leave a parameter that two models share to the other's table."""
        if row not in self.ceded:
            # Only a pending gradient's record moves, since the step keeps its table alive. Any
            # other table may already have been collected on some replicas.
            if self.pending[row]:
                theirs = heir.row_of[id(self.parameters[row])]
                heir.pending[theirs], self.pending[row] = True, False
                heir._known[theirs], heir._seen[theirs] = self._known[row], self._seen[row]
                heir._versions[theirs] = self._versions[row]
            compat.hooks.remove_all(self._hooks[row])
        self.ceded[row] = heir

    def unhook(self) -> None:
        for hooks in self._hooks:
            compat.hooks.remove_all(hooks)

    def require_hooked(self, rows: Sequence[int]) -> None:
        for row in rows:
            if accumulator(self.parameters[row]) is not self._nodes[row]:
                raise ShoalError(
                    f"`{self.names[row]}` changed dtype or device, and was used before the model "
                    "was next called, so its gradient was not averaged. Convert the model first, "
                    "and then prepare it."
                )

    # ---- Reading states ----

    def pending_states(self) -> bytes:
        """Each row's state if it is pending, and otherwise `ABSENT`."""
        states = bytearray(self.pending)
        for row in compress(range(len(states)), states):
            grad = self.parameters[row].grad
            if grad is None:  # `zero_grad` has dropped it.
                states[row] = self.pending[row] = ABSENT
            else:
                states[row] = _sparse(PENDING, grad) if grad.is_sparse else PENDING
        return bytes(states)

    def states(self, rows: Sequence[int]) -> bytes:
        """The state of each of these rows; any other is given as `ABSENT`."""
        if PENDING in self._known:
            self._refuse_edits_of_pending(rows)
        states = bytearray(len(self.parameters))
        for row in rows:
            grad = self.parameters[row].grad
            if grad is None:
                continue
            if self.pending[row]:
                state = PENDING
            elif self._known[row] == REDUCED and self._is_as_seen(row, grad):
                state = REDUCED
            else:
                state = EDITED
            states[row] = _sparse(state, grad) if grad.is_sparse else state
        return bytes(states)

    def has_pending(self) -> bool:
        return True in self.pending and any(self.pending_states())

    def lacks_any(self, rows: Sequence[int], states: bytes) -> bool:
        """Whether any of these rows could have a dense gradient, and in `states` has none."""
        return any(
            not ABSENT < states[row] <= STATE_MASK
            and self.parameters[row].requires_grad
            and row not in self.ceded
            for row in rows
        )

    def edited_gradients(self, states: bytes) -> list[Any]:
        edited = states.translate(_IS_EDITED)
        return [*map(gradient_of, compress(self.parameters, edited))] if True in edited else []

    # ---- The course of a step ----

    def begin_backward(self, shares: Shares, rank: int) -> None:
        """Make what `.grad` already holds fit to be added to."""
        if PENDING in self._known:
            postponed = [row for row, known in enumerate(self._known) if known == PENDING]
            self._refuse_edits_of_pending(postponed)
            self.mark_edited(postponed)
        if not shares.is_even and self.is_weighted and any(shares.parts):
            # A gradient that no hook has seen may be a local one, made by hand. If it is the
            # same everywhere, weighting does no harm: the factors' mean is 1.
            rows = range(len(self.parameters))
            self.scale([row for row in rows if self._is_unseen(row)], shares.factors[rank])

    def postpone(self) -> None:
        """Note the pending gradients, which must not be edited before they are averaged."""
        self._remember(list(compress(range(len(self.pending)), self.pending)), PENDING)

    def select_reached(self, states: Sequence[bytes], is_unanimous: bool) -> Selection:
        """The rows that have a gradient in any of `states`, made ready to be averaged."""
        if is_unanimous:
            return Selection(self, list(compress(range(len(states[0])), states[0])))
        rows = [row for row, column in enumerate(zip(*states, strict=True)) if any(column)]
        return self.conform(rows, states)

    def conform(self, rows: list[int], states: Sequence[bytes]) -> Selection:
        """Give each row a gradient of one layout on all replicas: sparse only if all are alike."""
        for row in rows:
            layouts = {theirs[row] >> STATE_BITS for theirs in states if theirs[row]}
            sparse_dims, parameter = layouts.pop() if len(layouts) == 1 else 0, self.parameters[row]
            if parameter.grad is None:
                zeros = torch.zeros_like(parameter)
                parameter.grad = zeros.to_sparse(sparse_dims) if sparse_dims else zeros
            elif parameter.grad.is_sparse and not sparse_dims:
                parameter.grad = parameter.grad.to_dense()
        return Selection(self, rows)

    def scale(self, rows: Sequence[int], factor: float) -> None:
        """Turn gradients that no hook has seen into weighted contributions."""
        for row in rows:
            parameter = self.parameters[row]
            grad = parameter.grad
            parameter.grad = None if grad is None or factor == 0 else grad.detach() * factor
            self.pending[row], self._known[row] = True, _UNKNOWN

    def mark_reduced(self, rows: Sequence[int]) -> None:
        self._remember(rows, REDUCED)

    def mark_applied(self, rows: Sequence[int], states: bytes) -> None:
        """Unless a backward comes first, the next step treats these gradients as edited."""
        if True in states.translate(_IS_EDITED):
            return self._remember(rows, _UNKNOWN)
        for row in rows:
            self.pending[row], self._known[row] = False, _UNKNOWN

    def mark_edited(self, rows: Sequence[int]) -> None:
        for row in rows:
            self._known[row] = _UNKNOWN

    def _remember(self, rows: Sequence[int], state: int) -> None:
        for row in rows:
            self._known[row], self.pending[row] = state, state == PENDING
            if (grad := self.parameters[row].grad) is not None:
                self._seen[row], self._versions[row] = weakref.ref(grad), compat.version(grad)

    def _is_as_seen(self, row: int, grad: Tensor) -> bool:
        return self._seen[row]() is grad and self._versions[row] == compat.version(grad)

    def _is_unseen(self, row: int) -> bool:
        grad = self.parameters[row].grad
        if grad is None or self.pending[row] or row in self.ceded:
            return False
        return not self._is_as_seen(row, grad)

    def _refuse_edits_of_pending(self, rows: Sequence[int]) -> None:
        for row in rows:
            grad = self.parameters[row].grad
            if self._known[row] != PENDING or grad is None or self._is_as_seen(row, grad):
                continue
            if (grad.coalesce().values() if grad.is_sparse else grad).any():  # Zeroing is harmless.
                raise ShoalError(
                    f"The gradient of `{self.names[row]}` was clipped or changed while it was only "
                    "this replica's. Run the last backward before a step outside "
                    "`strategy.no_sync()`."
                )


HookInstaller = Callable[[GradientTable, int, Node], Sequence[compat.hooks.Handle]]


def _sparse(state: int, grad: Tensor) -> int:
    return state | grad.sparse_dim() << STATE_BITS


def needs_a_row(parameter: Tensor) -> bool:
    """Whether it can have a gradient that the step is to average."""
    return (parameter.is_floating_point() or parameter.is_complex()) and not is_sharded(parameter)


def accumulator(parameter: Tensor) -> Node:
    """The node of autograd's graph that adds to `.grad`.

    Its hooks do not run for `autograd.grad`, nor reach copies of the model. A frozen parameter has
    one too, for the day that it is thawed.
    """
    trainable = parameter.requires_grad
    with torch.inference_mode(False), torch.enable_grad():
        node = get_gradient_edge(parameter.requires_grad_()).node
    parameter.requires_grad_(trainable)
    return node


def memory_order(tensor: Tensor) -> list[int]:
    """The permutation under which a channels-last or transposed tensor is contiguous."""
    strides = tensor.stride()
    return sorted(range(tensor.ndim), key=lambda axis: -strides[axis])


def gradient_of(parameter: Tensor) -> Tensor:
    """Its `.grad`, in a view that is contiguous for a channels-last one too, so needs no copy."""
    grad: Tensor = parameter.grad  # type: ignore[assignment]
    is_plain = parameter.is_contiguous() or grad.is_sparse
    return grad if is_plain else grad.permute(memory_order(parameter))
