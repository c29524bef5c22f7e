"""The trial that tells whether a module is row-wise. It needs no collective, and leaves no trace.

The module runs on two rows `ab`, on `baab`, and on `a`. Each row must get the same results in all
three, and `coupling.py` must find no operation that mixes rows. A cheap module also runs on the
real batch, since Python code may act otherwise on more rows.
"""

import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import CheckpointFunction

from shoal.base import compat, compat_tracing
from shoal.base.compat_sharding import is_shard
from shoal.whole.arguments import CONSTANTS, flatten, unflatten
from shoal.whole.coupling import require_uncoupled
from shoal.whole.graphs import ancestors_among, nodes_behind
from shoal.whole.plan import NO_TENSOR, Axes, DoesNotFit, NotRowWise, Plan
from shoal.whole.recorder import KEPT, OUTPUT, Recorder
from shoal.whole.snapshot import Snapshot
from shoal.whole.surroundings import Surroundings

# How far results may differ by rounding, by the bytes of the narrowest floats that a run used.
_TOLERANCES = {8: 1e-8, 4: 2e-3, 2: 0.25, 1: 0.5}
_MOST_COMPARED = 1 << 15  # Elements of a row.
_STEEP = 2.0**10  # Gradients are scaled up by this to show a backward that is not linear.

RESULT_FROM_RESULT = "computes one of its results from another"
_OTHER_RESULTS = "gives a row other results beside other rows"


class _Run(NamedTuple):
    rows: Sequence[int]
    inputs: list[Tensor]  # Those that require a gradient.
    outputs: list[Any]
    structure: Any
    recorder: Recorder
    has_custom_backward: bool


class Trial:
    """`forward(recorder, args, kwargs)` calls the module, with containers like those of `call`."""

    def __init__(
        self,
        module: nn.Module,
        forward: Callable[..., Any],
        call: Any,
        axes: Axes,
        is_averaged: Callable[[Tensor], bool],
    ) -> None:
        self.elements_a_row = 0
        self.leftovers: list[StorageWeakRef] = []  # What it could not take back from the module.
        self._module = module
        self._surroundings = Surroundings(module)
        self._forward = forward
        self._call = call
        self._axes = axes
        self._is_averaged = is_averaged  # Whether the step averages this leaf's gradient.
        self._outputs: Axes = ()
        self._tolerance = 0.0

    def judge(self, leaves: Sequence[Any], axis: int) -> Plan:
        """The plan for a row-wise module, from arguments with two rows. Raises `NotRowWise`."""
        _require_no_inner_hooks(self._module)
        if self._surroundings.iterators:
            reason = f"holds an iterator or file in `{self._surroundings.iterators[0]}`"
            raise NotRowWise(f"{reason}, which a trial could not put back", on_any_axis=True)
        few = self._run(leaves, [0, 1])
        few = few._replace(inputs=[], outputs=_copies(few.outputs))
        self._require_nothing_kept(few.recorder)
        twice = self._run(leaves, [1, 0, 0, 1])
        require_uncoupled(few.recorder.events, twice.recorder.events)
        floats = [
            v.dtype for e in few.recorder.events for v in e.outputs if v.dtype.is_floating_point
        ]
        self._tolerance = _TOLERANCES[min((dtype.itemsize for dtype in floats), default=4)]
        self._outputs = _output_axes(few, twice)
        self._require_same_rows(twice, few)
        del twice

        least_rows = 1
        try:
            self._require_same_rows(self._run(leaves, [0]), few)
        except NotRowWise:
            least_rows = 2
            self._require_same_rows(self._run(leaves, [0, 0]), few)
        if few.has_custom_backward:
            self._require_linear_backward(leaves, least_rows)
        recorder = few.recorder
        self.elements_a_row = recorder.elements // 2
        draws = any(event.is_random for event in recorder.events)
        return Plan(
            "", axis, self._axes, self._outputs, least_rows, draws, recorder.has_dynamic_shapes
        )

    def judge_real_share(self, leaves: Sequence[Any], rows: int, share: range) -> None:
        """After `judge`: raise `NotRowWise` unless a share gets what it does in the whole batch."""
        self._require_same_rows(self._run(leaves, share), self._run(leaves, range(rows)))

    def _require_nothing_kept(self, recorder: Recorder) -> None:
        """Finds what a module keeps beyond its surroundings, as in a library's global."""
        if recorder.survivors():
            gc.collect()
        if kept := recorder.survivors():
            self.leftovers += kept
            raise NotRowWise("keeps something of its rows", on_any_axis=True)

    def _run(self, leaves: Sequence[Any], rows: Sequence[int], saves: bool = False) -> _Run:
        grad_enabled = torch.is_grad_enabled()
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(grad_enabled),
            compat_tracing.unobserved(),
        ):
            picked = [
                _pick(leaf, axis, rows) for leaf, axis in zip(leaves, self._axes, strict=True)
            ]
            tensors = [leaf for leaf in picked if isinstance(leaf, Tensor)]
            cut = [leaf for leaf, axis in zip(picked, self._axes, strict=True) if axis is not None]
            recorder, call = Recorder(cut, tensors), unflatten(self._call, iter(picked))
            structure, first_node = flatten(call, []), compat_tracing.next_node_number()
            snapshot = Snapshot(self._module, self._surroundings)
            with _leaving_no_trace(snapshot, recorder, tensors, saves):
                result = self._forward(recorder, *call)

        after: list[Any] = []
        if flatten(call, after) != structure or any(
            a is not b for a, b in zip(after, picked, strict=True)
        ):
            raise NotRowWise("changes a list or dict that it is given", on_any_axis=True)
        outputs: list[Any] = []
        structure = flatten(result, outputs, into_objects=True)
        for output in outputs:
            if isinstance(output, Tensor):
                _note_output(output, recorder, tensors)
        inputs = [tensor for tensor in tensors if tensor.requires_grad]
        has_custom_backward = self._inspect_graph(outputs, inputs, first_node)
        return _Run(rows, inputs, outputs, structure, recorder, has_custom_backward)

    def _inspect_graph(self, outputs: list[Any], inputs: list[Tensor], first_node: int) -> bool:
        """Refuse gradients that nobody would average. Returns whether one is hand-written."""
        results = [each for each in outputs if isinstance(each, Tensor)]
        functions, own = set(), set(map(id, inputs))
        for node in nodes_behind(results, first_node):
            leaf = getattr(node, "variable", None)
            if (
                compat_tracing.node_number(node) < first_node
                if leaf is None
                else id(leaf) not in own and not self._is_averaged(leaf)
            ):
                reason = "uses a tensor with a gradient that is neither an argument nor a parameter"
                raise NotRowWise(reason, on_any_axis=True)
            functions.add(compat_tracing.custom_function_of(node))
        if ancestors_among(results):
            # Outside, no gradient would lead from the one to the other, as Grad-CAM needs.
            raise NotRowWise(RESULT_FROM_RESULT, on_any_axis=True)
        # A reentrant checkpoint cannot be differentiated by `autograd.grad`.
        return bool(functions - {None}) and CheckpointFunction not in functions

    def _require_same_rows(self, part: _Run, whole: _Run) -> None:
        if part.structure != whole.structure:
            raise NotRowWise("returns a container with an entry for each row")
        for ours, theirs, axis in zip(part.outputs, whole.outputs, self._outputs, strict=True):
            if axis == NO_TENSOR:
                is_same = _is_same_constant(ours, theirs)
            elif axis is None:
                is_same = self._is_close(ours, theirs)
            else:
                mine, all_rows = _by_row(ours, axis, part.rows), _by_row(theirs, axis, whole.rows)
                is_same = all(map(self._is_close, mine, (all_rows[row] for row in part.rows)))
            if not is_same:
                raise NotRowWise(_OTHER_RESULTS)

    def _require_linear_backward(self, leaves: Sequence[Any], least_rows: int) -> None:
        """Inside a row-wise module gradients are scaled, and each replica has only its rows'."""
        parameters = [p for p in self._module.parameters() if p.requires_grad and not is_shard(p)]
        with_rows = [
            a
            for leaf, a in zip(leaves, self._axes, strict=True)
            if getattr(leaf, "requires_grad", False)
        ]

        def gradients(rows: list[int], scale: float) -> list[Tensor]:
            run = self._run(leaves, rows, saves=True)
            total = sum(
                (weight * scale * part.real.double().sin()).sum()
                for output, axis in zip(run.outputs, self._outputs, strict=True)
                if axis not in (None, NO_TENSOR) and output.requires_grad
                for weight, part in zip((1, 3), _rows_by_number(output, axis, rows), strict=True)
                if part is not None
            )
            if not isinstance(total, Tensor):
                return []
            try:
                with compat_tracing.unobserved(), torch.random.fork_rng([]):
                    found = torch.autograd.grad(
                        total, [*run.inputs, *parameters], materialize_grads=True
                    )
            except Exception as error:
                raise NotRowWise(f"fails in backward on a few rows ({_brief(error)})") from error
            axes = [*with_rows, *[None] * len(parameters)]
            return [
                (g if a is None else torch.stack([*_by_row(g, a, rows)]).sum(0)).to_dense() / scale
                for g, a in zip(found, axes, strict=True)
            ]

        together = gradients([0, 1], 1.0)
        steep = _STEEP if self._tolerance < _TOLERANCES[2] else 8.0
        apart = [gradients([row] * least_rows, steep / least_rows) for row in (0, 1)]
        for whole, *parts in zip(together, *apart, strict=True):
            if not self._is_close((parts[0] + parts[1]) / least_rows, whole):
                raise NotRowWise("has a hand-written backward that is not linear, or mixes rows")

    def _is_close(self, one: Any, other: Any) -> bool:
        if not isinstance(one, Tensor) or one.shape != other.shape:
            return False
        stride = one.numel() // _MOST_COMPARED | 1
        one, other = (tensor.detach().flatten()[::stride] for tensor in (one, other))
        if torch.equal(one, other):
            return True
        if not (one.is_floating_point() or one.is_complex()):
            return self._tolerance >= _TOLERANCES[2]
        sizes = other.abs().double()
        scale = sizes[sizes < 1e9].mean().nan_to_num().item()  # Masks hold huge numbers.
        return torch.allclose(one, other, self._tolerance, self._tolerance * scale, equal_nan=True)


@contextmanager
def _leaving_no_trace(
    snapshot: Snapshot, recorder: Recorder, inputs: list[Tensor], saves: bool
) -> Iterator[None]:
    gpus = {tensor.device for tensor in inputs if tensor.is_cuda}
    try:
        with ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng(gpus))
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            # Most runs have no backward, so they keep no activations for one.
            stack.enter_context(saved_tensors_hooks(Tensor.detach if saves else _drop, _unpack))
            stack.enter_context(recorder.watching())
            yield
    except NotRowWise:
        raise
    except Exception as error:
        raise DoesNotFit(f"fails on a few rows ({_brief(error)})") from error
    finally:
        recorder.undo_writes()
        changes, has_drawn = snapshot.restore_state(), snapshot.restore_streams()
        undeclared = snapshot.restore_buffers()
    if has_drawn:
        raise NotRowWise("draws from Python's or NumPy's generator", on_any_axis=True)
    if undeclared:
        raise NotRowWise(f"updates the buffer `{undeclared[0]}`", on_any_axis=True)
    for name, value in changes:
        if not isinstance(value, Tensor) or recorder.is_from_rows(value):
            raise NotRowWise(f"keeps state in `{name}`", on_any_axis=True)
        recorder.note(KEPT, value)  # It may be a cache of something that has no rows.


def _copies(outputs: list[Any]) -> list[Any]:
    """Tensors that hold neither the run's memory nor its graph."""
    return [each.detach().clone() if isinstance(each, Tensor) else each for each in outputs]


def _drop(tensor: Tensor) -> None:
    return None


def _unpack(saved: Tensor | None) -> Tensor:
    if saved is None:
        raise NotRowWise("differentiates inside its forward", on_any_axis=True)
    return saved


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:90]}"


def _require_no_inner_hooks(module: nn.Module) -> None:
    """A hook must see the whole batch. The module's own run outside its `forward`, and so do."""
    for name, child in list(module.named_modules())[1:]:
        hooks = [hook for each in compat_tracing.call_hooks(child) for hook in each.values()]
        # Torch's own, for weight norm and pruning, look only at weights.
        if any(not type(hook).__module__.startswith("torch.nn.utils") for hook in hooks):
            raise NotRowWise(f"has a hook on `{name}`", on_any_axis=True)
        if any(compat_tracing.GLOBAL_MODULE_HOOKS):
            raise NotRowWise("has children, and there is a hook on all modules", on_any_axis=True)


def _pick(leaf: Any, axis: int | None, rows: Sequence[int]) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf
    picked = leaf.detach()
    if axis is not None:
        picked = picked.index_select(axis, torch.tensor(rows, device=leaf.device))
    return (picked.clone() if picked.is_inference() else picked).requires_grad_(leaf.requires_grad)


def _note_output(output: Tensor, recorder: Recorder, inputs: list[Tensor]) -> None:
    if output.layout is not torch.strided or output.is_nested:
        raise NotRowWise("returns a sparse or nested tensor", on_any_axis=True)
    if output.ndim == 0 and recorder.is_from_rows(output):
        raise NotRowWise("reduces its rows to one number, such as a loss", on_any_axis=True)
    aliased = [tensor for tensor in inputs if compat.shares_memory(tensor, output)]
    if aliased and not any(output is tensor for tensor in aliased):
        # Autograd would not know that a write to the result changes the input too.
        raise NotRowWise("returns a view of its input", on_any_axis=True)
    recorder.note(OUTPUT, output)


def _output_axes(few: _Run, twice: _Run) -> Axes:
    if few.structure != twice.structure:
        raise NotRowWise("returns a container with an entry for each row")

    def axis_of(small: Any, large: Any) -> int | None:
        if not isinstance(small, Tensor):
            return NO_TENSOR
        return next((a for a, size in enumerate(small.shape) if size != large.shape[a]), None)

    return tuple(map(axis_of, few.outputs, twice.outputs))


def _by_row(tensor: Any, axis: int, rows: Sequence[int]) -> Sequence[Tensor]:
    """A part for each row. An axis that has been flattened with the next holds several entries."""
    if not isinstance(tensor, Tensor) or tensor.ndim <= axis or tensor.shape[axis] % len(rows):
        raise NotRowWise(_OTHER_RESULTS)
    return tensor.tensor_split(len(rows), axis)


def _rows_by_number(tensor: Tensor, axis: Any, rows: list[int]) -> list[Tensor | None]:
    """The parts that are row 0, joined, and those that are row 1."""
    parts = _by_row(tensor, axis, rows)
    chosen = [[part for part, row in zip(parts, rows, strict=True) if row == n] for n in (0, 1)]
    return [torch.cat(each, axis) if each else None for each in chosen]


def _is_same_constant(one: Any, other: Any) -> bool:
    if one is other or (isinstance(one, CONSTANTS) and type(one) is type(other) and one == other):
        return True
    # Such as a cache that is still empty.
    is_alike = type(one) is type(other) and hasattr(one, "__dict__") and not callable(one)
    return is_alike and repr(vars(one)) == repr(vars(other))
