"""One unit: FSDP2 gathers its parameters for each call and backward, and reduces their gradients.

FSDP is given a *holder* of the user's module, and not the module itself. So the user's keeps its
class and has no hooks, and any part of it can be called.
"""

import weakref
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any, cast, final

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.distributed.fsdp import fully_shard

from shoal.base import compat, compat_fsdp, compat_sharding
from shoal.base.errors import ShoalError
from shoal.base.nests import map_tensors
from shoal.groups.calls import named
from shoal.groups.group import Group
from shoal.sharding.collectives import SAME_PATH, AllGather, ReduceScatter, Workspace
from shoal.sharding.mesh import Mesh
from shoal.training.gradients import accumulator


class _Holder(nn.Module):
    def __init__(self, module: nn.Module, inner: Sequence[nn.Module]) -> None:
        super().__init__()
        self.module, self.inner = module, nn.ModuleList(inner)

    def forward(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return fn(args, kwargs)


@final
class Unit:
    """Making one replaces its `parameters` by shards. The root is given all of the `inner` ones.

    `on_gradient` is a hook for each gathered parameter's gradient, before that is accumulated.
    """

    def __init__(
        self,
        name: str,
        module: nn.Module,
        parameters: Sequence[nn.Parameter],
        inner: Sequence["Unit"],
        mesh: Mesh,
        group: Group,
        workspace: Workspace | None,
        on_gradient: Callable[..., Any],
    ) -> None:
        self.name = name
        self.is_open = False  # Its modules hold whole parameters, for a call that is running.
        self._group = group
        self._on_gradient = on_gradient
        self._holder: Any = cast(Any, _Holder(module, [unit._holder for unit in inner]))
        others = set(module.parameters()) - set(parameters)
        # The root reshards too, or `model.parameters()` would depend on what ran last.
        fully_shard(self._holder, mesh=mesh, reshard_after_forward=True, ignored_params=others)
        self._holder.set_custom_all_gather(AllGather(name, group, workspace))
        self._holder.set_custom_reduce_scatter(ReduceScatter(name, group, workspace))
        if mesh.device_type == "cpu":  # Nothing overlaps there, so to prefetch only takes memory.
            self._holder.set_modules_to_backward_prefetch([self._holder])
        self.state = compat_fsdp.State(self._holder)
        self.state.before_reducing(self._agree_on_gradients)
        self._places = self.state.places()
        self._memory = self._describe_memory()
        self._gathered: list[nn.Parameter] = []  # The same objects at every call.
        self._nodes: list[Node] = []  # Their accumulators, whose hooks last as long as they do.

    def call(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """`fn(args, kwargs)`, while the modules hold the whole parameters."""

        def run(args: Any, kwargs: Any) -> Any:
            if not self._gathered:
                self._hook_gathered()
            self.is_open = True
            try:
                result = fn(args, kwargs)
            finally:
                self.is_open = False
            # FSDP starts the backward by a hook on each result, which a view loses if written to.
            return map_tensors(_unless_view, result)

        return self._holder(run, args, kwargs)

    def follow(self) -> None:
        """Catch up with what the user has done to the shards, or raise if that is not possible."""
        for ((members, name), *_), gathered in zip_longest(self._places, self._gathered):
            held: Any = members.get(name)
            is_ours = held is not None and compat_sharding.is_sharded(held)
            if not is_ours or (gathered is not None and held.dtype != gathered.dtype):
                raise ShoalError(
                    f"A parameter `{name}` in {self.name} was replaced or converted after it was "
                    "sharded. Make such changes first, and then pass `shard=`."
                )
        self.state.follow_shards()
        before, self._memory = self._memory, self._describe_memory()
        for (rows, storage), (old_rows, old_storage) in zip(self._memory, before, strict=True):
            if rows() is old_rows() and storage != old_storage:
                raise ShoalError(
                    f"A sharded parameter in {self.name} was given other `.data`, which torch "
                    "ignores for a DTensor. Write into it instead: `parameter.data.copy_(new)`."
                )

    def _describe_memory(self) -> list[tuple[weakref.ref[Tensor], int]]:
        shards = self.state.shards()
        return [(weakref.ref(compat_fsdp.local_rows(s)), compat.storage_id(s)) for s in shards]

    def reset(self) -> None:
        """For the root: forget a forward or backward that raised."""
        self._holder.reset_iter_state()

    def drop_gradients(self) -> None:
        for parameter in self._gathered:
            parameter.grad = None

    def _hook_gathered(self) -> None:
        self._gathered = [members[name] for (members, name), *_ in self._places]
        for parameter in self._gathered:
            compat_sharding.mark_gathered(parameter)
            if parameter.is_floating_point() or parameter.is_complex():
                self._nodes.append(accumulator(parameter))
                self._nodes[-1].register_prehook(self._on_gradient)

    def _agree_on_gradients(self) -> None:
        """Reduce those that any replica has. The rest stay None, or Adam would move them."""
        if torch.is_grad_enabled():
            raise ShoalError(
                "A sharded model has no second derivatives, since its weights are freed as the "
                "backward passes. Leave `create_graph=True` out, or do not shard this model."
            )
        mine = bytes(parameter.grad is not None for parameter in self._gathered)
        everyone = self._group.all_gather_bytes(
            named(f"the backward of {self.name} {SAME_PATH}"), mine
        )
        for parameter, *has_gradient in zip(self._gathered, *everyone, strict=True):
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.to_dense()
            elif parameter.grad is None and any(has_gradient):
                parameter.grad = torch.zeros_like(parameter)


def _unless_view(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.requires_grad and compat_fsdp.is_view(tensor) else tensor
