"""Noticing, cheaply enough to ask at every forward, that the user has changed a model."""

from collections.abc import Callable, Iterable
from itertools import chain
from operator import is_
from typing import Any

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from shoal.base import compat, compat_tracing


def _layers_and_parameters(module: nn.Module) -> Iterable[dict[Any, Any]]:
    return compat_tracing.members(module)[:2]


class ModelWatch:
    """Compares by identity the values in some dicts of each submodule, and parameters' memory."""

    def __init__(
        self,
        model: nn.Module,
        dicts_of: Callable[[nn.Module], Iterable[dict[Any, Any]]] = _layers_and_parameters,
    ) -> None:
        self._dicts_of = dicts_of
        self.look(model)

    def look(self, model: nn.Module) -> None:
        """Take the model as it is now to be unchanged."""
        self._dicts = [each for module in model.modules() for each in self._dicts_of(module)]
        self._values = list(chain.from_iterable(map(dict.values, self._dicts)))
        self._parameters = [
            parameter
            for parameter in model.parameters()
            if not nn.parameter.is_lazy(parameter) and parameter.layout is torch.strided
        ]
        # `model.to` and `.data = ...` swap a parameter's storage. While we refer to the old one,
        # no other can take its address.
        self._storages = [StorageWeakRef(p.untyped_storage()) for p in self._parameters]
        self._addresses = list(map(compat.storage_id, self._parameters))

    def has_changed(self) -> bool:
        values = list(chain.from_iterable(map(dict.values, self._dicts)))
        return not (
            len(values) == len(self._values)
            and all(map(is_, values, self._values))
            and list(map(compat.storage_id, self._parameters)) == self._addresses
        )
