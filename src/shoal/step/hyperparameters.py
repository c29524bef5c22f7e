"""An optimizer's hyperparameters, in the forms in which replicas compare them."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, final

from torch import Tensor

from shoal.tensors.digests import digest, digest_text
from shoal.tensors.host_copy import HostCopy

_PLAIN = frozenset([float, int, bool, str, type(None)])


@final
class Hyperparameters:
    """Those of one moment. If it `is_late`, it can be read only once `copies` are ready."""

    def __init__(self, groups: Sequence[dict[str, Any]], is_late: bool) -> None:
        self.copies: list[HostCopy] = []
        self.is_constant = True  # Whether none can change in place.
        self._is_late = is_late
        self._groups = [
            {name: self._keep(name, value) for name, value in group.items()} for group in groups
        ]

    def _keep(self, name: str, value: Any) -> Any:
        if name in ("params", "param_names"):
            return len(value)
        if type(value) in _PLAIN:
            return value
        if type(value) is tuple:
            return tuple([self._keep(name, item) for item in value])
        self.is_constant = False
        if not isinstance(value, Tensor):
            return float(value) if isinstance(value, float) else digest(value)
        if value.is_cuda and self._is_late:
            self.copies.append(HostCopy(value))
            return self.copies[-1].tensor
        return value.detach().to("cpu", copy=True)

    @cached_property
    def digest(self) -> int:
        values = [value for group in self._groups for value in group.values()]
        return digest_text(repr(values if self.is_constant else _listed(values)))

    def describe(self) -> dict[str, str]:
        described = {"the number of parameter groups": str(len(self._groups))}
        for index, group in enumerate(self._groups):
            for name, value in group.items():
                described[f"`{name}` of parameter group {index}"] = str(_listed(value))
        return described


def _listed(value: Any) -> Any:
    """With numbers in place of tensors, whose `repr` is rounded."""
    if isinstance(value, (list, tuple)):
        return tuple(map(_listed, value))
    return value.tolist() if isinstance(value, Tensor) else value
