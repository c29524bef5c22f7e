"""The table that says which of a model's gradients are the whole batch's, and which are local.

The user may set, clip or zero `.grad` at any time, and torch has no hook for that. So the table
notes each gradient's identity and version counter, and finds edits by looking again.
"""

import weakref
from collections.abc import Callable, Container, Iterable, Sequence
from itertools import compress, count, pairwise
from operator import attrgetter
from typing import Any, final

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge

from shoal import compat
from shoal.base.errors import ShoalError
from shoal.compat.sharding import is_sharded
from shoal.groups.calls import Call, named
from shoal.groups.group import Group, Route
from shoal.groups.zero_rows import is_worth_a_look, looks_mostly_zero, reduce_nonzero_rows

# A gradient's state takes one byte: one of these, and above it the number of sparse dimensions.
ABSENT = 0  # `.grad` is None.
REDUCED = 1  # Averaged over replicas, and untouched since.
PENDING = 2  # Holds weighted contributions that are not averaged yet.
EDITED = 3  # Set or changed by the user: it may be the whole batch's, or local and unweighted.
STATE_BITS = 2
STATE_MASK = (1 << STATE_BITS) - 1
IS_EDITED = bytes(state & STATE_MASK == EDITED for state in range(256))  # For `bytes.translate`.

_LOOKING = named("finding the gradients that are mostly zeros")
_LOOK_EVERY = 101  # Averagings. A prime, so that it does not fall in step with a script's cycle.


@final
class GradientTable:
    """One row for each parameter of a model, stored by column.

    Rows are only ever added, so a table's `number` and a row mean the same on every replica.
    """

    ORDER = attrgetter("number")

    def __init__(self, number: int, model: nn.Module, loss_is_summed: bool, route: Route) -> None:
        self.number = number
        self.model = weakref.ref(model)
        self.loss_is_summed = loss_is_summed
        self.route = route
        self.has_optimizer = False
        self.has_shards = any(map(is_sharded, model.parameters()))  # Those have no rows.
        self.has_local_statistics = False  # In BatchNorm layers, by the user's choice.
        self.has_had_a_graph = False  # In `.grad`, as after `backward(create_graph=True)`.
        self.updates = 0  # For a loop that compares the model after some of them.
        self.unweighted_in: int | None = None  # The backward whose gradients need no weighing.
        self.names: list[str] = []
        self.parameters: list[Tensor] = []
        self.row_of: dict[int, int] = {}  # By the parameter's `id`.
        self.pending = bytearray()  # Whether a backward has added to it since it was averaged.
        self.postponed: set[int] = set()  # Pending under `no_sync`, when edits are errors.
        # Rows whose parameter a later model shares, and that model's table, which tracks it now.
        self.ceded: dict[int, GradientTable] = {}
        # The `id`s of parameters, such as embeddings, whose gradient was lately mostly zeros. This
        # is the same on all replicas. It picks how a gradient travels, and never changes its mean.
        self.mostly_zero: set[int] = set()
        self._averagings = 0
        self._is_reduced = bytearray()  # This holds only while the gradient is as it was `_seen`.
        self._seen: list[tuple[Callable[[], Tensor | None], int]] = []  # With its version.
        # The accumulator, whose hooks last only as long as it does; those; and what it is made for.
        self._hooked: dict[int, tuple[Node, Sequence[compat.hooks.Handle], object]] = {}

    # ---- Rows ----

    def add(self, name: str, parameter: Tensor, install: "HookInstaller") -> int:
        row = self.row_of[id(parameter)] = len(self.parameters)
        self.names.append(name)
        self.parameters.append(parameter)
        self.pending.append(False)
        self._is_reduced.append(False)
        self._seen.append((lambda: None, 0))
        self._hook(row, install)
        return row

    def rehook(self, row: int, install: "HookInstaller") -> bool:
        """Follow a parameter that was converted or resized in place. Returns whether it was."""
        parameter = self.parameters[row]
        is_changed = self._hooked[row][2] != (parameter.shape, parameter.dtype)
        if is_changed or not self.is_hooked(row):
            # Torch makes a new accumulator only once the old is gone.
            compat.hooks.remove_all(self._hooked.pop(row)[1])
            self._hook(row, install)
        return is_changed

    def _hook(self, row: int, install: "HookInstaller") -> None:
        node = accumulator(parameter := self.parameters[row])
        self._hooked[row] = node, install(self, row, node), (parameter.shape, parameter.dtype)

    def is_hooked(self, row: int) -> bool:
        return accumulator(self.parameters[row]) is self._hooked[row][0]

    def unhook(self) -> None:
        for _, hooks, _ in self._hooked.values():
            compat.hooks.remove_all(hooks)

    def cede(self, row: int, heir: "GradientTable") -> None:
        """Leave a parameter that two models share to the other's table."""
        # Only a pending gradient's record moves, since the step keeps its table alive. Any other
        # table may already have been collected on some replicas.
        if self.pending[row]:
            theirs = heir.row_of[id(self.parameters[row])]
            heir.pending[theirs], heir._seen[theirs] = True, self._seen[row]
            heir.postponed |= {theirs} if row in self.postponed else set()
            self.pending[row] = False
            self.postponed.discard(row)
        compat.hooks.remove_all(self._hooked[row][1])
        self.ceded[row] = heir

    # ---- Reading states ----

    def pending_states(self) -> bytes:
        """Each row's state if it is pending, and otherwise `ABSENT`."""
        states = bytearray(self.pending)
        for row in compress(count(), states):
            grad = self.parameters[row].grad
            if grad is None:  # `zero_grad` has dropped it.
                states[row] = self.pending[row] = ABSENT
            else:
                states[row] = _sparse(PENDING, grad) if grad.is_sparse else PENDING
        return bytes(states)

    def states(self, rows: Sequence[int]) -> bytes:
        """The state of each of these rows; any other is given as `ABSENT`."""
        if self.postponed:
            self._refuse_edits(self.postponed.intersection(rows))
        states = bytearray(len(self.parameters))
        for row in rows:
            if (grad := self.parameters[row].grad) is None:
                continue
            seen, version = self._seen[row]
            if self.pending[row]:
                state = PENDING
            elif self._is_reduced[row] and seen() is grad and version == compat.version(grad):
                state = REDUCED
            else:
                state = EDITED
            states[row] = _sparse(state, grad) if grad.is_sparse else state
        return bytes(states)

    def lacks_any(self, rows: Iterable[int], states: bytes) -> bool:
        """Whether any of these rows could have a dense gradient, and in `states` has none."""
        return any(
            not ABSENT < states[row] <= STATE_MASK
            and self.parameters[row].requires_grad
            and row not in self.ceded
            for row in rows
        )

    def unseen_rows(self) -> list[int]:
        """Those whose gradient no hook has seen as it is now. It may have been made by hand."""
        return [
            row
            for row, parameter in enumerate(self.parameters)
            if parameter.grad is not None and not self.pending[row] and row not in self.ceded
            if not self._is_as_seen(row, parameter.grad)
        ]

    # ---- The course of a step ----

    def postpone(self) -> None:
        """Note the pending gradients, which must not be edited before they are averaged."""
        self.postponed = set(compress(count(), self.pending))
        self._remember(self.postponed, is_reduced=False)

    def resume(self) -> None:
        """Another backward is about to add to the gradients that were postponed."""
        self._refuse_edits(self.postponed)
        self.postponed.clear()

    def weigh(self, rows: Sequence[int], weigh: "Weigher") -> None:
        """Turn gradients that no hook has seen into contributions."""
        for row in rows:
            if (grad := self.parameters[row].grad) is not None:
                self.parameters[row].grad = weigh(self, row, grad.detach())
            self.pending[row], self._is_reduced[row] = True, False
        self.postponed.difference_update(rows)

    def conform(self, rows: list[int], states: Sequence[bytes]) -> None:
        """Give each row a gradient of one layout on all replicas: sparse only if all are alike."""
        for row in rows:
            layouts = {theirs[row] >> STATE_BITS for theirs in states if theirs[row]}
            sparse_dims, parameter = layouts.pop() if len(layouts) == 1 else 0, self.parameters[row]
            if parameter.grad is None:
                zeros = torch.zeros_like(parameter)
                parameter.grad = zeros.to_sparse(sparse_dims) if sparse_dims else zeros
            elif parameter.grad.is_sparse and not sparse_dims:
                parameter.grad = parameter.grad.to_dense()

    def look_for_zeros(self, group: Group, rows: Sequence[int]) -> None:
        """Now and then, renew `mostly_zero`. Every replica has just averaged these gradients."""
        self._averagings += 1
        if self._averagings > 2 and self._averagings % _LOOK_EVERY:
            return
        parameters: list[Any] = [self.parameters[row] for row in rows]
        if large := [each for each in parameters if is_worth_a_look(group, each)]:
            # The means are equal, but a replica on another kind of device may judge otherwise.
            mine = bytes(looks_mostly_zero(each.grad) for each in large)
            verdicts = map(all, zip(*group.all_gather_bytes(_LOOKING, mine), strict=True))
            self.mostly_zero -= {*map(id, parameters)}
            self.mostly_zero |= {*map(id, compress(large, verdicts))}

    def mark_reduced(self, rows: Sequence[int]) -> None:
        self._remember(rows, is_reduced=True)
        self.postponed.difference_update(rows)

    def mark_applied(self, rows: Sequence[int], states: bytes) -> None:
        """Unless a backward comes first, the next step treats these gradients as edited."""
        if True in states.translate(IS_EDITED):
            self._remember(rows, is_reduced=False)
        for row in rows:
            self.pending[row] = self._is_reduced[row] = False
        self.postponed.difference_update(rows)

    def mark_edited(self, rows: Sequence[int]) -> None:
        for row in rows:
            self._is_reduced[row] = False

    def _remember(self, rows: Iterable[int], is_reduced: bool) -> None:
        for row in rows:
            self._is_reduced[row] = is_reduced
            self.pending[row] &= not is_reduced
            if (grad := self.parameters[row].grad) is not None:
                self._seen[row] = weakref.ref(grad), compat.version(grad)

    def _is_as_seen(self, row: int, grad: Tensor) -> bool:
        seen, version = self._seen[row]
        return seen() is grad and version == compat.version(grad)

    def _refuse_edits(self, rows: Iterable[int]) -> None:
        for row in sorted(rows):
            if (grad := self.parameters[row].grad) is None or self._is_as_seen(row, grad):
                continue
            if (grad.coalesce().values() if grad.is_sparse else grad).any():  # Zeroing is harmless.
                raise ShoalError(
                    f"The gradient of `{self.names[row]}` was clipped or changed while it was only "
                    "this replica's. Run the last backward before a step outside "
                    "`strategy.no_sync()`."
                )


Rows = dict[GradientTable, list[int]]  # Some rows of some tables, in one order on all replicas.
HookInstaller = Callable[[GradientTable, int, Node], Sequence[compat.hooks.Handle]]
Weigher = Callable[[GradientTable, int, Tensor], Tensor | None]


def average(group: Group, call: Call, selected: Rows, done: Container[int] = ()) -> None:
    """Replace these gradients by their means. Replicas have agreed on which they are.

    `done` has the `id`s of any parameters among them whose gradients are the means already.
    """
    selected = {table: rows for table, rows in selected.items() if rows and group.size > 1}
    by_route: dict[Route, list[Tensor]] = {}
    mostly_zero: set[int] = set()
    for table, rows in selected.items():
        by_route.setdefault(table.route, []).extend(map(table.parameters.__getitem__, rows))
        mostly_zero |= table.mostly_zero
    for route, parameters in by_route.items():
        if rest := [each for each in parameters if id(each) not in done] if done else parameters:
            _average(group, call, rest, route, mostly_zero)
    for table, rows in selected.items():
        table.look_for_zeros(group, rows)


def _average(
    group: Group, call: Call, parameters: list[Any], route: Route, mostly_zero: set[int]
) -> None:
    grads = gradients_of(parameters)
    if not mostly_zero and route.fuse and group.try_all_reduce_many(call, grads, "mean"):
        return
    # Autograd can hand two parameters views of one tensor, as for `a.view(-1) + b.view(-1)`.
    dense = [grad for grad in grads if not grad.is_sparse]
    if len(set(map(compat.storage_id, dense))) < len(dense) and overlap(dense):
        for parameter in parameters:
            parameter.grad = parameter.grad.detach().clone()
        grads = gradients_of(parameters)
    places = [place for place, each in enumerate(parameters) if id(each) in mostly_zero]
    reduce_nonzero_rows(group, call, grads, "mean", places, route)


def overlap(tensors: Iterable[Tensor]) -> bool:
    """Whether any two of these dense tensors lie on the same memory."""
    spans = sorted([(each.data_ptr(), each.nbytes) for each in tensors if each.numel()])
    return any(start + length > following for (start, length), (following, _) in pairwise(spans))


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


def gradients_of(parameters: Iterable[Any]) -> list[Tensor]:
    """Each `.grad`, in a view that is contiguous for a channels-last one too, so needs no copy."""
    return [
        p.grad if p.is_contiguous() or p.grad.is_sparse else p.grad.permute(memory_order(p))
        for p in parameters
    ]
