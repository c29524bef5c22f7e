"""What stands in a sandbox for a thing that cannot be copied."""

from collections.abc import Callable
from typing import Any, NoReturn, final


class Tripped(BaseException):
    """Code in a sandbox used what is hidden from it. `except Exception` does not swallow this."""


@final
class Tripwire:
    """Whatever is done to it raises `Tripped`. It can only be passed around."""

    def __init__(self, trip: Callable[[], NoReturn]) -> None:
        object.__setattr__(self, "trip", trip)

    def _spring(self, *_: Any, **__: Any) -> NoReturn:
        object.__getattribute__(self, "trip")()
        raise AssertionError

    __getattribute__ = __setattr__ = __delattr__ = __call__ = __repr__ = __format__ = _spring
    __bool__ = __len__ = __iter__ = __next__ = __contains__ = __index__ = __float__ = _spring
    __getitem__ = __setitem__ = __delitem__ = __enter__ = __exit__ = __eq__ = _spring
    __hash__ = object.__hash__
