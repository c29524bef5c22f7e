"""One unit: its parameters are gathered for each call, and again for that call's backward.

The whole tensors come out of one autograd function, whose inputs are the user's parameters and
whose backward reduces the gradients. So hooks, accumulation and freezing are torch's own.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, final

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from shoal import compat
from shoal.base.nests import map_tensors, tensors_in
from shoal.sharding import saved
from shoal.sharding.tensor import ShardedParameter, ShardedTensor
from shoal.sharding.traffic import Load, Traffic
from shoal.step.comparing import is_due

_ENTERED = "shoal units"  # In a node's metadata: the calls that ended with it.
_SAMPLE = 256  # Elements of a weight, at even intervals.


@final
class Unit:
    """`inside` names the units around it."""

    def __init__(
        self,
        name: str,
        inside: tuple[str, ...],
        module: nn.Module,
        parameters: Sequence[Any],
        traffic: Traffic,
        is_whole_batch: bool,
    ) -> None:
        self.is_open = False  # A call is running that gathered it.
        self.is_in_modules = False  # They hold its whole tensors, in place of its parameters.
        self._name, self._inside, self._traffic = name, inside, traffic
        self._is_whole_batch, self._calls = is_whole_batch, 0
        self._parameters: list[ShardedParameter] = [*parameters]
        # A whole tensor could not stand in for a subclass, which may have methods of its own.
        usual = [each for each in parameters if type(each) is ShardedParameter]
        self._places = compat.sharding.places_of(module, usual)
        self._wholes: dict[int, Tensor] = {}  # By the parameter's `id`, while it is open.
        # Torch's own layers take one path, so all replicas ask for their weights alike, if at all.
        self._is_one_layer = type(module) in (nn.Embedding, nn.Linear)

    def call(self, fn: Callable[[], Any], earlier: list[Load]) -> Any:
        """`fn()`, with the unit gathered. `earlier` has the calls whose backward follows this."""
        traffic = self._traffic
        parameters = [each for each in self._parameters if each.device.type == traffic.device.type]
        if not parameters:  # As after `model.cpu()`. Each operator then gathers for itself.
            return fn()
        load = Load(self._name, self._inside, (*(each.shard_memory for each in parameters),))
        for parameter in parameters:
            compat.sharding.spare_hooks_from_none(parameter)
        with torch.enable_grad():  # For `fn` may turn gradients on.
            wholes: Any = compat.applying(_Lend)(traffic, load, *parameters)
        node = next(filter(None, (whole.grad_fn for whole in wholes)), None)
        versions: list[int] = []

        def again(index: int) -> Tensor:
            if versions:
                saved.require_unchanged(parameters[index], versions[index])
            return traffic.gather(load)[index]

        regathers = {whole: partial(again, index) for index, whole in enumerate(wholes)}
        with self._lending(parameters, wholes), saved.left_out(regathers):
            result = fn()
        versions += map(compat.version, parameters)
        if not (outputs := [each for each in tensors_in(result) if each.requires_grad]):
            return result
        if node is not None and not _leads_to(node, outputs):
            anchor = next(whole for whole in wholes if whole.requires_grad)
            tied = {id(each): _Tie.apply(each, anchor) for each in outputs}
            result, outputs = map_tensors(lambda t: tied.get(id(t), t), result), [*tied.values()]
        if not self._is_one_layer:
            # Replicas may need other weights of a block, or none. So all gather as they enter it.
            for output in outputs:
                if (last := compat.base_of(output).grad_fn) is not None:
                    notes: Any = last.metadata
                    if _ENTERED not in notes:
                        notes[_ENTERED] = []
                        last.register_prehook(partial(_enter_backward, notes[_ENTERED]))
                    notes[_ENTERED].append((traffic, load, earlier[-1:]))
            earlier.append(load)
        return result

    @contextmanager
    def _lending(self, parameters: list[ShardedParameter], wholes: Any) -> Iterator[None]:
        """What is written to the whole tensors meanwhile reaches the parameters."""
        lent = [(p, p.shard_memory, whole) for p, whole in zip(parameters, wholes, strict=True)]
        versions = [*map(saved.version_of, wholes)]
        for parameter, memory, whole in lent:
            memory.lend(whole, parameter)
            self._wholes[id(parameter)] = compat.sharding.dress_as(parameter, whole)
        self.is_open = True
        try:
            yield
            # In the whole-batch loop, a module that writes is given the whole batch.
            if not self._is_whole_batch and compat.backward_id() == compat.NO_BACKWARD:
                self._expect_alike(wholes, versions != [*map(saved.version_of, wholes)])
        finally:
            self.is_open = False
            self._wholes.clear()
            for (parameter, memory, whole), version in zip(lent, versions, strict=True):
                compat.sharding.take_attributes(parameter, whole)
                if (whole.shape, whole.dtype) != (memory.shape, memory.dtype):  # By `.data =`.
                    memory.whole, parameter.data = None, whole.detach()
                memory.release()
                if saved.version_of(whole) != version:
                    compat.mark_changed([parameter])

    def _expect_alike(self, wholes: Sequence[Tensor], was_written: bool) -> None:
        """A call may have set weights from this replica's share. Through `.data` it leaves no mark.

        So all values are compared at widening intervals; and on the CPU, a sample at other calls.
        """
        self._calls += 1
        home, name = self._traffic.home, f"a weight of {self._name}"
        if was_written or is_due(self._calls):
            for whole in wholes:
                home.expect_alike(name, whole)
        elif wholes[0].is_cpu:
            samples = [each.data.reshape(-1)[:: each.numel() // _SAMPLE | 1] for each in wholes]
            home.expect_alike(name, torch.cat([each.real.float() for each in samples]))

    def call_in_modules(self, fn: Callable[[], Any]) -> Any:
        """`fn()`, with no shard in sight: kernels and compiled code then need not know of them."""
        swaps = [
            (module, name, parameter, whole)
            for module, name, parameter in self._places
            if (whole := self._wholes.get(id(parameter))) is not None
        ]
        for module, name, parameter, whole in swaps:
            compat.sharding.swap_parameter(module, name, parameter, whole)
        self.is_in_modules = True
        try:
            return fn()
        finally:
            self.is_in_modules = False
            for module, name, parameter, whole in swaps:
                compat.sharding.swap_parameter(module, name, whole, parameter)


@compat.uncompiled
def _enter_backward(entered: list[tuple[Traffic, Load, list[Load]]], grads: Any) -> None:
    for traffic, load, following in reversed(entered):  # The outermost returned last.
        traffic.gather(load)
        for each in following:
            traffic.prefetch(each)


def _leads_to(target: Node, outputs: list[Tensor]) -> bool:
    """Whether a backward from the `outputs` reaches `target`, a node that was made before them."""
    first, seen = compat.tracing.node_number(target), set()
    nodes = [each.grad_fn for each in outputs]
    for node in nodes:
        if node is target:
            return True
        if node is not None and node not in seen and compat.tracing.node_number(node) > first:
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
    return False


class _Lend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, traffic: Traffic, load: Load, *parameters: Tensor) -> Any:
        ctx.traffic, ctx.load = traffic, load
        ctx.set_materialize_grads(False)
        gathered = dict(zip(load.memories, traffic.gather(load), strict=True))
        wholes = [gathered[memory].data for memory in load.memories]  # Two may have one memory.
        pairs = zip(wholes, parameters, strict=True)
        ctx.mark_non_differentiable(*(whole for whole, each in pairs if not each.requires_grad))
        return (*wholes,)

    @staticmethod
    @compat.uncompiled
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        reduced = ctx.traffic.reduce(ctx.load, grads, sum(ctx.needs_input_grad))
        return None, None, *(memory and ShardedTensor.of(memory) for memory in reduced)


class _Tie(torch.autograd.Function):
    """A replica whose rows used none of a unit's weights must still join in reducing them."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, weight: Tensor) -> Tensor:
        return output.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
