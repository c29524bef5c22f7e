"""The private parts of FSDP2 and `DeviceMesh`. They are slow to import, so only sharding does."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor


class MeshOfOneGroup(DeviceMesh):
    """`DeviceMesh.from_group`, for a process that has no default group."""

    def __init__(self, group: dist.ProcessGroup, name: str, device_type: str) -> None:
        ranks = list(range(group.size()))
        super().__init__(
            device_type, ranks, mesh_dim_names=(name,), _init_backend=False, _rank=group.rank()
        )
        names: Any = [name]
        self._dim_group_names, self._pg_registry = names, {name: group}
        torch._C._distributed_c10d._register_process_group(names[0], group)

    def get_rank(self) -> int:
        return self._rank

    def get_local_rank(self, mesh_dim: int | str | None = None) -> int:
        return self._rank


def answer_for_whole_tensors(applies: Callable[[Any], bool]) -> None:
    """Mend the two operators that give a Python value, for the `DTensor`s to which it `applies`.

    Torch's `.item()` of a norm or a sum is that of this replica's rows alone, and its `equal` needs
    a default process group.
    """
    handlers: Any = DTensor._op_dispatcher._custom_op_handlers

    def handle(op: Any, args: Any, kwargs: Any) -> Any:
        if any(map(applies, args)):
            return op(*(each.full_tensor() if applies(each) else each for each in args), **kwargs)
        del handlers[op]  # Torch takes its own way only in the absence of a handler.
        try:
            return op(*args, **kwargs)
        finally:
            handlers[op] = handle

    for op in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.equal.default):
        handlers[op] = handle


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def unmark(module: nn.Module) -> None:
    """Transformers would take these marks to mean that there is a default process group."""
    for each in module.modules():
        vars(each).pop("_is_fsdp_managed_module", None)
        vars(each).pop("_fsdp_use_orig_params", None)


class State:
    """What FSDP keeps for a module that was given to `fully_shard`."""

    def __init__(self, module: Any) -> None:
        self._state = module._get_fsdp_state()
        self._groups = self._state._fsdp_param_groups  # One, or none if it has no parameters.
        self._parameters = [each for group in self._groups for each in group.fsdp_params]

    @property
    def has_unfinished_backward(self) -> bool:
        return bool(self._state._state_ctx.post_backward_final_callback_queued)

    @property
    def is_started(self) -> bool:
        return self._state._is_root is not None

    def start_as_root(self) -> None:
        """Otherwise the first module to be called would take itself for the root."""
        self._state._lazy_init()

    def before_reducing(self, hook: Callable[[], None]) -> None:
        """Call `hook` whenever the gathered parameters' gradients are about to be reduced."""
        for group in self._groups:

            def post_backward(*args: Any, own: Any = group.post_backward) -> None:
                hook()
                own(*args)

            group.post_backward = post_backward

    def places(self) -> list[list[tuple[dict[str, Any], str]]]:
        """For each parameter: every dict of a module's that holds it, and its name there."""
        infos = [each._module_info for each in self._parameters]
        return [
            [
                (module._parameters, name)
                for module, name in zip(
                    [info.module, *info.shared_modules],
                    [info.param_name, *info.shared_param_names],
                    strict=True,
                )
            ]
            for info in infos
        ]

    def shards(self) -> list[Any]:
        return [each.sharded_param for each in self._parameters]

    def follow_shards(self) -> None:
        """Take up shards that have other memory, which FSDP would not notice by itself."""
        for each in self._parameters:
            if each.sharded_state.name == "SHARDED":
                each.reset_sharded_param()


def local_rows(shard: Any) -> Tensor:
    """`to_local`, unseen by autograd and by dispatch modes."""
    rows: Tensor = shard._local_tensor
    return rows
