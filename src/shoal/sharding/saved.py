"""Keeping gathered weights out of autograd's graph, which would hold them until the backward.

The graph gets a note of where each lies, and gathers it again when it needs it. Nothing is freed
by force, so a gathered weight that the user's code keeps stays valid.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from shoal import compat
from shoal.sharding.rules import window_of
from shoal.whole.split.storage import look_through

Regather = Callable[[], Tensor]

_gathered: dict[int, Regather] = {}  # By the id of a storage that is in use now.


@contextmanager
def left_out(wholes: Mapping[Tensor, Regather]) -> Iterator[None]:
    """In this block, autograd saves none of the `wholes`, nor their views."""
    # Holding the storages keeps others from taking their ids, even after `whole.data = other`.
    held = [whole.untyped_storage() for whole in wholes]
    added = {compat.storage_id(whole): regather for whole, regather in wholes.items()}
    _gathered.update(added)
    try:
        with _hooks():
            yield
    finally:
        for key in added:
            _gathered.pop(key, None)
        del held


def _hooks() -> AbstractContextManager[Any]:
    """Hooks that are there already, such as activation checkpointing's, go on deciding."""
    if compat.sharding.has_saved_tensor_hooks() or compat.tracing.is_being_transformed():
        return nullcontext()
    can_hook = compat.sharding.can_hook_saved_tensors()
    return saved_tensors_hooks(_pack, _unpack) if can_hook else nullcontext()


def unseen_by_other_hooks() -> AbstractContextManager[Any]:
    """For a call that may be abandoned. Activation checkpointing counts what is saved."""
    if compat.sharding.has_saved_tensor_hooks():
        return saved_tensors_hooks(_pack, _unpack)
    return nullcontext()


@compat.uncompiled
def _pack(tensor: Tensor) -> Any:
    if type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested:
        regather = _gathered.get(compat.storage_id(tensor))
        if regather is not None and not (tensor.is_conj() or tensor.is_neg()):
            return regather, tensor.dtype, window_of(tensor)
    # An output refers to the node that saves it, and the two would never be freed.
    return tensor if tensor.grad_fn is None else tensor.detach(), compat.version(tensor)


@compat.uncompiled
def _unpack(packed: Any) -> Tensor:
    if isinstance(packed[0], Tensor):
        require_unchanged(*packed)  # With hooks, torch no longer checks.
        return packed[0]
    regather, dtype, window = packed
    return look_through(regather(), dtype, window)


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else compat.version(tensor)


def require_unchanged(tensor: Tensor, version: int) -> None:
    if compat.version(tensor) != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: a tensor of shape {tuple(tensor.shape)} is at version "
            f"{compat.version(tensor)}; expected version {version} instead."
        )
