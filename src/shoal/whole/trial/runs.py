"""Running a copy of a module on a few rows, and refusing what it does besides returning tensors."""

import warnings
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from shoal import compat
from shoal.base.allocator import release_freed_memory
from shoal.base.nests import tensors_in
from shoal.compat.tracing import attributes_of
from shoal.state import contents
from shoal.state.sandbox import Change, Sandbox, Variable
from shoal.state.streams import Streams
from shoal.state.tripwire import Tripped
from shoal.tensors.digests import digest
from shoal.whole.arguments import flatten, is_block_mask, map_once, unflatten
from shoal.whole.divisions.sample import Sample
from shoal.whole.graphs import ancestors_among, nodes_behind
from shoal.whole.holdings import NOTHING_HELD, Holdings
from shoal.whole.plan import UNUSED, Axes
from shoal.whole.split.storage import order_of, pick_rows
from shoal.whole.trial import lengths, trust
from shoal.whole.trial.attention import Attention, given_mask
from shoal.whole.trial.bounds import require_in_bounds
from shoal.whole.trial.foreign import CustomOperators, stopping_patches
from shoal.whole.trial.lengths import Lengths
from shoal.whole.trial.methods import Methods, length
from shoal.whole.trial.recorder import Mark, Recorder
from shoal.whole.trial.refusals import RESULT_FROM_RESULT, DoesNotFit, Inconclusive, binding, refuse

_ARGUMENTS = "<arguments>"  # The name of their copy.
_LARGEST_COPIED_BUFFER = 1 << 20  # Elements. Statistics are small, and masks are not written to.

# Given a run's outputs, and its inputs and parameters that require a gradient, with their axes.
Backward = Callable[[list[Any], list[tuple[Tensor, int | None]]], None]


class TrialRun(NamedTuple):
    rows: Sequence[int]
    outputs: list[Any]  # Its results, and then what it has stored in its arguments.
    structure: Any
    recorder: Recorder
    lengths: Lengths
    has_custom_backward: bool
    draws_unseen: bool  # Whether a kernel drew random numbers that no operator declared.
    sample: Sample | None = None  # If its rows have unlike sizes.


class Roles(NamedTuple):
    """What a trial needs to know of the job."""

    is_vouched: bool  # Then only the module's axes are in question, and it may keep state.
    is_averaged: Callable[[Tensor], bool]  # Whether the step averages this leaf's gradient.
    is_ours: Callable[[Any], bool]  # Whether Shoal gives this layer the whole batch's statistics.


class Subject:
    """The module that is on trial. `leaves` have two rows, and `call` has their containers.

    They end with what its objects hold. `counts` are the positions of integers that are followed,
    and `writable` those of the tensors that it may change in place.
    """

    def __init__(
        self,
        module: nn.Module,
        call: Any,
        leaves: Sequence[Any],
        axes: Axes,
        roles: Roles,
        counts: Sequence[int] = (),
        writable: Sequence[int] = (),
    ) -> None:
        self.module = module
        self.axes = axes
        self.is_vouched = roles.is_vouched
        self.variables: list[Variable] = []  # With `objects`, all that it reached outside itself.
        self.objects: list[Any] = []
        self.has_kernel = False
        self.is_compiled = False  # Whether any part of it is.
        self.has_effects = False  # Whether the real module would change itself, or communicate.
        self.is_sharded = False  # Whether the real module would gather weights.
        self.dtypes: set[torch.dtype] = set()  # Of all that it has computed.
        self.written: set[int] = set()  # Those of the `writable` with rows that it has changed.
        self.attention = Attention()
        self._call = call
        self._leaves = leaves
        self._held = next((leaf for leaf in leaves if type(leaf) is Holdings), NOTHING_HELD)
        self._first_held = len(leaves) - len(self._held.values)
        self._unused = set(range(self._first_held, len(leaves)))
        self._dropped = set(self._unused)
        self._counts, self._writable = counts, writable
        self._roles = roles
        self._sandbox: Sandbox | None = None
        self._operators = CustomOperators()
        self._is_private: dict[int, bool] = {}  # By the storages of the copy's tensors.
        self._tensors: list[tuple[Tensor, Tensor]] = []  # Each original with its copy.
        self._stand_ins: dict[Any, Tensor] = {}

    @property
    def float_bytes(self) -> int:
        """Of the narrowest floats that it has computed."""
        return min((each.itemsize for each in self.dtypes if each.is_floating_point), default=4)

    def used_axes(self) -> Axes:
        """A layer is given the cache of all layers, and only its own part need be cut."""
        unused = () if self.has_kernel else self._unused  # Nothing shows what a kernel is given.
        return tuple(UNUSED if index in unused else axis for index, axis in enumerate(self.axes))

    def replaced(self) -> tuple[int, ...]:
        """The positions of the held tensors with rows that are gone from the objects afterwards."""
        axes, dropped = self.used_axes(), self._dropped - self.written
        return tuple(i - self._first_held for i in dropped if axes[i] not in (None, UNUSED))

    def close(self) -> None:
        if (sandbox := self._sandbox) is not None:
            variables, objects = self._operators.close()
            self.variables += [*sandbox.variables.values(), *variables]
            self.objects += [*sandbox.memoised, *objects]
            self._operators = CustomOperators()
            sandbox.close()
        self._sandbox, self._is_private, self._tensors = None, {}, []

    def run(
        self, rows: Sequence[int], after: TrialRun | None = None, backward: Backward | None = None
    ) -> TrialRun:
        """Call the copy on these of its two rows. Lengths are followed `after` a first run."""
        grad_enabled = torch.is_grad_enabled()
        streams = Streams.of_torch(leaf.device for leaf in self._leaves if isinstance(leaf, Tensor))
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(grad_enabled),
            streams.set_aside(),
            warnings.catch_warnings(action="ignore"),
            # Most runs have no backward, so they keep no activations for one.
            saved_tensors_hooks(Tensor.detach if backward else lambda _: None, _unpack),
            self._refusing_errors(),
            binding(),
        ):
            run = self._run(rows, after, backward, streams)
        if self._stand_ins:  # Memory is scarce, and the records keep glibc from reusing its holes.
            release_freed_memory()
        return run

    def _run(
        self,
        rows: Sequence[int],
        after: TrialRun | None,
        backward: Backward | None,
        streams: Streams,
    ) -> TrialRun:
        sandbox = self._sandbox = self._sandbox or self._new_sandbox()
        module, self.attention.rows = sandbox.copy(self.module), len(rows)
        picked, cut = self._pick(rows)
        read = self._follow_lengths(picked, after)
        (args, kwargs), objects = self._arguments(sandbox, picked)
        given = Holdings(objects, lengths.INTEGERS)
        tensors = [leaf for leaf in picked if isinstance(leaf, Tensor)]
        recorder = Recorder(cut, tensors, self._is_private.get, self._operate)
        recorder.writable = {compat.storage_id(picked[index]): index for index in self._writable}
        random_state, attributes = streams.get_state(), _attributes(tensors)
        with Methods(recorder, read, self._roles.is_ours) as methods, recorder, stopping_patches():
            try:
                result = self._forward(module, args, kwargs)
            finally:
                self.has_kernel |= bool(recorder.kernel_results)
        if sandbox.tripped:
            raise Tripped(sandbox.tripped)
        self.variables += [(vars(F), name) for name in methods.functions if name in vars(F)]
        if _attributes(tensors) != attributes:
            raise refuse("gives its input an attribute")
        self.written |= {index for index in recorder.changed if self.axes[index] is not None}

        returned: list[Any] = []
        stored = Holdings(objects, lengths.INTEGERS)
        structure = flatten(result, returned, stored.holders)
        used = methods.used.union(map(id, returned))
        self._unused -= {index for index, leaf in enumerate(picked) if id(leaf) in used}
        if any(isinstance(each, Tensor) and id(each) in used for each in given.values):
            read.loose_ends |= read.checks  # A growing cache passes through every length.
        kept = set(map(id, (*returned, *stored.values)))
        self._dropped -= {index for index, leaf in enumerate(picked) if id(leaf) in kept}
        # Each run has its own copies of the objects, so one that is returned goes by its number.
        returned = [stored.holders.get(id(each), each) for each in lengths.pinned(returned)]
        # One that it has used may be stored as a copy in the real call, as by `contiguous()`.
        old = set(map(id, tensors)) - used
        outputs = returned + [None if id(v) in old else lengths.plain(v) for v in stored.values]
        for output in outputs:
            if isinstance(output, Tensor):
                self._note_output(output, recorder, tensors)
        pairs = product(tensors_in(returned), tensors_in(outputs[len(returned) :]))
        if any(result is not held and compat.shares_memory(result, held) for result, held in pairs):
            raise refuse("stores a view of its result")  # Outside, they would be two tensors.
        self.has_kernel |= bool(recorder.kernel_results)
        if recorder.kernel_results and digest(cut) != digest(self._pick(rows)[1]):
            raise refuse("changes its input in place")
        if not stored.is_complete:
            raise refuse("changes an object that it is given")
        self.is_compiled |= any(map(compat.tracing.is_compiled, sandbox.originals()))
        self.dtypes.update(value.dtype for event in recorder.events for value in event.outputs)
        has_custom_node = self._inspect_graph(outputs, returned, tensors)
        holders = given.holders | stored.holders
        is_spent = self._judge_changes(sandbox.changes(), holders, recorder)
        if backward is not None:
            start = len(recorder.events)
            leaves = [*zip(picked, self.axes, strict=True), *((t, None) for _, t in self._tensors)]
            with recorder:
                backward(outputs, [x for x in leaves if getattr(x[0], "requires_grad", False)])
            if any(event.name == Mark.ITEM for event in recorder.events[start:]):
                raise refuse("reads a tensor's value in its backward")
            is_spent |= self._judge_changes(sandbox.changes(), holders, recorder)
        self.has_effects |= is_spent or methods.has_batch_norm
        self.is_sharded |= bool(self._stand_ins)
        if is_spent:
            self.close()  # Each run starts from the real module's state.
        copies = [_without_graph(each) if isinstance(each, Tensor) else each for each in outputs]
        is_custom = has_custom_node or methods.has_custom_function
        structure = structure, repr(stored.structure)
        draws_unseen = streams.get_state() != random_state
        return TrialRun(rows, copies, structure, recorder, read, is_custom, draws_unseen)

    def _follow_lengths(self, picked: list[Any], after: TrialRun | None) -> Lengths:
        read = Lengths(picked, self.axes, after and after.lengths)
        for index in self._counts:
            picked[index] = read.count(index, picked[index])
        return read

    def _forward(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        return module.forward(*args, **kwargs)

    def _operate(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        require_in_bounds(op, args)
        return self._operators.run(op, args, kwargs)

    @contextmanager
    def _refusing_errors(self) -> Iterator[None]:
        try:
            yield
        except (Tripped, Exception) as error:
            tripped = self._sandbox and self._sandbox.tripped
            if tripped or isinstance(error, Tripped):
                raise refuse(f"uses `{tripped or error}`, which a trial cannot copy") from None
            if isinstance(error, (torch.OutOfMemoryError, MemoryError)):
                raise Inconclusive("ran out of memory in its trial", on_any_axis=True) from None
            brief = f"{type(error).__name__}: {' '.join(str(error).split())[:90]}"
            raise DoesNotFit(f"fails on a few rows ({brief})") from error

    # ---- The copy ----

    def _new_sandbox(self) -> Sandbox:
        stand_in = (lambda *_: trust.Inert()) if self.is_vouched else trust.stand_in
        sandbox = Sandbox(trust.access, self._copy_tensor, unwatched, stand_in)
        sandbox.put(len, length)
        sandbox.put(range, lengths.counting)
        self.attention.put_into(sandbox)
        return sandbox

    def _copy_tensor(self, tensor: Tensor) -> Tensor:
        """Weights and large buffers share the original's memory, and may not be written to."""
        with unwatched(), compat.without_subclasses():
            is_weight = isinstance(tensor, nn.Parameter)
            is_private = not is_weight and tensor.numel() <= _LARGEST_COPIED_BUFFER
            if compat.sharding.is_shard(tensor):
                key = tensor.shape, tensor.dtype  # Blocks that are alike take the memory of one.
                if key not in self._stand_ins:
                    self._stand_ins[key] = compat.sharding.stand_in(tensor)
                data = self._stand_ins[key]
            else:
                data = tensor.detach().clone() if is_private else tensor.detach()
            twin = nn.Parameter(data, False) if is_weight and type(data) is Tensor else data
            if type(twin) is not type(tensor) and not compat.sharding.is_shard(tensor):
                twin = data.as_subclass(type(tensor))
            if twin.layout is torch.strided and not twin.is_nested:
                self._is_private[compat.storage_id(twin)] = is_private
            self._tensors.append((tensor, twin))
            return twin.requires_grad_(tensor.requires_grad)

    def _pick(self, rows: Sequence[int]) -> tuple[list[Any], list[Tensor]]:
        """The leaves for these rows, and those of them that have any."""

        def pick(leaf: Any, axis: int | None) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            own = pick_rows(leaf, axis, rows, order_of(leaf))
            must_copy = own.is_inference() or (axis is None and id(leaf) in writable)
            return (own.clone() if must_copy else own).requires_grad_(leaf.requires_grad)

        writable = {id(self._leaves[index]) for index in self._writable}
        picked = map_once(pick, self._leaves, self.axes)
        return picked, [t for t, axis in zip(picked, self.axes, strict=True) if axis is not None]

    def _arguments(self, sandbox: Sandbox, picked: list[Any]) -> tuple[Any, list[Any]]:
        """The copy's arguments, and the objects among them."""
        held = self._held
        self.objects += [each for each in held.structure if isinstance(each, type)]
        for leaf, real in zip(picked, self._leaves, strict=True):
            if is_block_mask(type(leaf)):
                sandbox.put(leaf, given_mask(type(leaf)))
            elif type(leaf) in lengths.INTEGERS:
                sandbox.put(leaf, leaf)
            elif isinstance(leaf, Tensor):
                sandbox.put(leaf, leaf)
                for name, value in vars(real).items():
                    is_constant = contents.is_a(value, contents.CONSTANTS)
                    vars(leaf)[name] = value if is_constant else sandbox.tripwire(f"x.{name}")
        call = unflatten(self._call, iter(picked))
        held.fill(picked[self._first_held :])
        try:
            return sandbox.copy_apart((call, held.objects), _ARGUMENTS)  # type: ignore[no-any-return]
        finally:
            held.fill(held.values)

    # ---- What it did ----

    def _note_output(self, output: Tensor, recorder: Recorder, inputs: list[Tensor]) -> None:
        if output.layout is not torch.strided or output.is_nested:
            raise refuse("returns a sparse or nested tensor")
        is_input = any(output is tensor for tensor in inputs)
        if not is_input and (attributes_of(output) or type(output) not in (Tensor, nn.Parameter)):
            raise refuse("returns a tensor that has attributes, or a class of its own")
        recorder.note(Mark.OUTPUT, output)
        if output.ndim == 0 and recorder.is_from_rows(output):
            raise refuse("reduces its rows to one number, such as a loss")
        if not is_input and any(compat.shares_memory(tensor, output) for tensor in inputs):
            # Autograd would not know that a write to the result changes the input too.
            raise refuse("returns a view of its input")

    def _judge_changes(
        self, changes: list[Change], holders: Container[int], recorder: Recorder
    ) -> bool:
        """It may cache a tensor that has nothing of the rows. Returns whether it has changed."""
        if self.is_vouched:
            return True
        changes = [change for change in changes if id(change.holder) not in holders]
        for name, _, value in changes:
            if name.startswith(_ARGUMENTS):  # The real call is given new lists and dicts.
                raise refuse("changes a list or dict that it is given")
            if not contents.is_a(value, Tensor) or recorder.is_from_rows(value):
                raise refuse(f"keeps state in `{name}`")
            recorder.note(Mark.KEPT, value)
        for real, twin in self._tensors:
            storage = twin.layout is torch.strided and compat.storage_id(twin)
            is_compared = self._is_private.get(storage) and storage not in recorder.written
            if twin.requires_grad != real.requires_grad or (
                is_compared and digest(twin) != digest(real)
            ):
                raise refuse("updates a buffer, or freezes a parameter")
        return bool(changes or recorder.written)

    def _inspect_graph(self, outputs: list[Any], returned: list[Any], inputs: list[Tensor]) -> bool:
        """Refuse gradients that nobody would average. Returns whether one is hand-written."""
        results = [each for each in outputs if isinstance(each, Tensor)]
        originals = {id(twin): real for real, twin in self._tensors}
        nodes, own = list(nodes_behind(results, 0)), set(map(id, inputs))
        leaves = [node.variable for node in nodes if hasattr(node, "variable")]
        for leaf in leaves + [each for each in results if each.requires_grad and each.is_leaf]:
            if id(leaf) not in own and not self._roles.is_averaged(originals.get(id(leaf), leaf)):
                raise refuse(
                    "uses a tensor with a gradient that is neither an argument nor a parameter"
                )
        if set(map(id, ancestors_among(results))) & set(map(id, returned)):
            # Outside, no gradient would lead from the one to the other, as Grad-CAM needs.
            raise refuse(RESULT_FROM_RESULT)
        return any(map(compat.tracing.custom_function_of, nodes))


@contextmanager
def unwatched() -> Iterator[None]:
    with compat.tracing.without_modes(), compat.tracing.without_function_modes():
        yield


def _without_graph(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)


def _attributes(tensors: list[Tensor]) -> list[dict[str, int]]:
    return [{name: id(value) for name, value in attributes_of(each).items()} for each in tensors]


def _unpack(saved: Tensor | None) -> Tensor:
    if saved is None:
        raise refuse("differentiates inside its forward")
    return saved
