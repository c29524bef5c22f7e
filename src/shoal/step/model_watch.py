"""Noticing, cheaply enough to ask at every forward, that the user has changed a model."""

from itertools import chain
from operator import is_

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from shoal import compat


class ModelWatch:
    """Compares by identity each submodule's layers and parameters, and the parameters' memory."""

    def __init__(self, model: nn.Module) -> None:
        self.look(model)

    def look(self, model: nn.Module) -> None:
        """Take the model as it is now to be unchanged."""
        self._dicts = [
            each for module in model.modules() for each in compat.tracing.members(module)
        ]
        self._values = list(chain.from_iterable(map(dict.values, self._dicts)))
        self._parameters = [
            parameter
            for parameter in model.parameters()
            if not nn.parameter.is_lazy(parameter) and parameter.layout is torch.strided
        ]
        # `model.to` and `.data = ...` swap a parameter's storage. While we refer to the old one,
        # no other can take its address.
        self._storages = [StorageWeakRef(torch.Tensor.untyped_storage(p)) for p in self._parameters]
        self._memory = self._describe_memory()

    def has_changed(self) -> bool:
        values = list(chain.from_iterable(map(dict.values, self._dicts)))
        is_same = len(values) == len(self._values) and all(map(is_, values, self._values))
        return not is_same or self._describe_memory() != self._memory

    def has_moved(self) -> bool:
        return self._describe_memory() != self._memory

    def _describe_memory(self) -> list[int]:
        """Lengths too, since `p.data = p.data[:n]` keeps the storage."""
        parameters = self._parameters
        return [*map(compat.storage_id, parameters), *map(torch.Tensor.numel, parameters)]
