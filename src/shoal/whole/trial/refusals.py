"""The ways in which a trial can end early. Each one's text completes "opened, because it ..."."""

from collections.abc import Iterator
from contextlib import contextmanager

from shoal.whole.plan import Plan

RESULT_FROM_RESULT = "computes one of its results from another"

_raised: list[list["NotRowWise"]] = []


class NotRowWise(BaseException):
    """There is no evidence that the module is row-wise. Its `except Exception` lets this pass."""

    def __init__(self, reason: str, *, on_any_axis: bool = False, gathers: bool = False) -> None:
        super().__init__(reason)
        self.on_any_axis = on_any_axis  # No other way to cut the arguments would do better.
        self.gathers = gathers  # It does what a split tensor cannot.
        if _raised:
            _raised[-1].append(self)

    def plan(self) -> Plan:
        # With split inputs, a result that another is computed from would have to stay split.
        takes_rows = not (
            self.gathers or type(self) is DoesNotFit or str(self) == RESULT_FROM_RESULT
        )
        return Plan(str(self), gathers=self.gathers, may_split_inputs=takes_rows)


class MixesRows(NotRowWise):
    """There is evidence that it is not."""


class DoesNotFit(NotRowWise):
    """The module raised on some rows, so perhaps its arguments were cut in the wrong way."""


class Inconclusive(NotRowWise):
    """The trial says nothing about the module, and another may do better."""


REFUSALS = {kind.__name__: kind for kind in (NotRowWise, MixesRows, DoesNotFit, Inconclusive)}


def refuse(reason: str) -> NotRowWise:
    """A refusal that holds however the arguments are cut."""
    return NotRowWise(reason, on_any_axis=True)


@contextmanager
def binding() -> Iterator[None]:
    """A refusal in this block stands, even if a bare `except:` of the module's swallows it."""
    raised: list[NotRowWise] = []
    _raised.append(raised)
    try:
        yield
    finally:
        _raised.pop()
    if raised:
        raise raised[0]
