"""A `DeviceMesh` whose collectives are those of Shoal's group.

So they are checked and have a deadline like any other, and torch's default process group stays
the user's own.
"""

import itertools
from collections.abc import Callable
from typing import Any, NoReturn, final

import torch
import torch.distributed as dist

from shoal.backend.methods import METHODS, Method
from shoal.backend.tensors import Place
from shoal.backend.work import Finished
from shoal.base import compat, compat_fsdp
from shoal.base.compat_sharding import is_shard
from shoal.base.errors import ShoalError
from shoal.groups.group import Group

_numbers = itertools.count()


@final
class Mesh(compat_fsdp.MeshOfOneGroup):
    is_shoals = True  # For `compat_sharding.is_shard`, which imports nothing.

    def __init__(self, group: Group, device: torch.device) -> None:
        # Torch caches by equality of meshes, so each needs a name of its own.
        super().__init__(_ProcessGroup(group), f"shoal-{next(_numbers)}", device.type)
        compat_fsdp.answer_for_whole_tensors(is_shard)

    def __deepcopy__(self, memo: object) -> "Mesh":
        return self

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise ShoalError(
            "This would save only one replica's rows of a sharded tensor. Call "
            "`strategy.full_state_dict(model)` on every replica, and save what the chief gets; or "
            "give the model and optimizer to a `shoal.Checkpointer`."
        )


@final
class _ProcessGroup(dist.ProcessGroup):
    """For what operators on shards exchange, as a norm does. Each call blocks."""

    def __init__(self, group: Group) -> None:
        super().__init__(group.rank, group.size)  # type: ignore[call-arg]
        self.group = group

    def getBackendName(self) -> str:
        return "shoal"


def _route(name: str, method: Method | None) -> Callable[..., Any]:
    @compat.eager
    def collective(self: _ProcessGroup, *arguments: Any, **keywords: Any) -> Any:
        place = Place(self.group.rank, self.group.size)
        plan, _ = method.plan(place, arguments, keywords) if method else (None, None)
        if plan is None or not plan.fits_shared_memory:
            raise ShoalError(
                f"This operation on a sharded tensor needs `{name}` in a form that Shoal lacks. "
                "Do it on `tensor.full_tensor()`, on every replica."
            )
        plan.run(self.group)
        return Finished(plan.outputs)

    return collective


for _name, _method in METHODS.items():
    if hasattr(dist.ProcessGroup, _name):
        setattr(_ProcessGroup, _name, _route(_name, _method))
