"""Taking torch's private names so that `import shoal` does not depend on any of them."""

import pkgutil
from typing import Any, NoReturn, final

import torch

from shoal.base.errors import ShoalError


def borrow(name: str) -> Any:
    """The object with this dotted name, or else one that raises `ShoalError` when it is used."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return Missing(name)


@final
class Missing:
    """It stands for a function, a class, a module or a container that this torch does not have."""

    def __init__(self, name: str) -> None:
        self._name = name

    def refuse(self, *_: object, **__: object) -> NoReturn:
        raise ShoalError(
            f"Shoal needs `{self._name}`, which torch {torch.__version__} has removed or changed. "
            "Upgrade Shoal, or install a torch that it was tested with. `shoal doctor` lists all "
            "that differs."
        )

    __call__ = __bool__ = __len__ = __iter__ = __instancecheck__ = __subclasscheck__ = refuse

    def __getattr__(self, name: str) -> "Missing":
        if name.startswith("__"):  # Python and `inspect` probe for these.
            raise AttributeError(name)
        return self

    def __mro_entries__(self, bases: object) -> tuple[type]:
        """A class can be derived from it, but has no instances."""
        return (type("Missing", (), {"__new__": self.refuse}),)
