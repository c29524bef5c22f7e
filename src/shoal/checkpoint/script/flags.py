"""Which layers the loop has frozen, or put in another mode. No `state_dict` has either."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any, final

from shoal import compat
from shoal.checkpoint.entries.prepared import ModelEntry

_requires_grad, _training = attrgetter("requires_grad"), attrgetter("training")


@final
class Flags:
    """Only changes since `restore` are saved, so what the script sets before that still counts."""

    def __init__(self, models: Sequence[ModelEntry]) -> None:
        self._models = models
        parameters, modules = self._find(0)
        self._names = [*parameters, *modules]
        self._parameters, self._modules = [*parameters.values()], [*modules.values()]
        self._latest = self._read()
        self._changed: dict[str, bool] = {}

    def changed(self) -> dict[str, bool]:
        """This is called after every step. What it returns is never altered."""
        if (now := self._read()) != self._latest:
            rows = zip(self._names, self._latest, now, strict=True)
            self._changed = self._changed | {name: new for name, old, new in rows if new != old}
            self._latest = now
        return self._changed

    def load(self, changed: dict[str, bool]) -> None:
        for copy in range(max((len(model.copies) for model in self._models), default=0)):
            parameters, modules = self._find(copy)
            for name, value in changed.items():
                if name in parameters:
                    parameters[name].requires_grad_(value)
                elif name in modules:
                    modules[name].training = value
        self._latest, self._changed = self._read(), changed

    def _read(self) -> list[bool]:
        return [*map(_requires_grad, self._parameters), *map(_training, self._modules)]

    def _find(self, copy: int) -> tuple[dict[str, Any], dict[str, Any]]:
        parameters, modules = {}, {}
        for entry in self._models:
            model = entry.copies[copy % len(entry.copies)]
            for key, parameter in model.named_parameters(entry.name):
                parameters[compat.plain_key(key)] = parameter
            for key, module in model.named_modules(prefix=entry.name):
                modules[compat.plain_key(key)] = module
        return parameters, modules
