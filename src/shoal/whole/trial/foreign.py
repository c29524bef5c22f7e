"""Code of the user's that torch itself calls, and that the copy therefore does not replace."""

import enum
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any, final

from torch import Tensor, nn

from shoal import compat
from shoal.base.nests import tensors_in
from shoal.state import contents
from shoal.state.sandbox import Sandbox, Variable, is_sandboxed
from shoal.state.tripwire import Tripped
from shoal.whole.trial.refusals import refuse
from shoal.whole.trial.trust import access, is_trusted, stand_in


def is_foreign(frame: FrameType) -> bool:
    """Whether it runs code that is neither copied nor trusted."""
    name = dict.get(frame.f_globals, "__name__") or ""
    package = name.partition(".")[0]
    return not (
        package == "shoal"
        or package.startswith("namedtuple_")  # Its generated constructor.
        or is_sandboxed(frame)
        or is_trusted(name)
        or package in sys.stdlib_module_names
    )


@contextmanager
def stopping_patches() -> Iterator[None]:
    """End the trial before foreign code gets a tensor or a module, as a patch of torch would.

    An enum's methods count too, as enums are not copied. Other code, such as a signal's handler,
    has nothing to do with the trial. A tensor subclass and an operator's kernel are let through,
    since torch hands them its work on purpose. So is an import, which must not stop halfway.
    """
    let_through = 0

    def on_call(frame: FrameType, event: str, _: Any) -> Any:
        nonlocal let_through
        if let_through:
            return None
        name = frame.f_code.co_name
        is_import = frame.f_code.co_filename.startswith("<frozen importlib")
        is_subclass = name == "__torch_function__" and is_foreign(frame)
        if is_import or is_subclass or name == "__torch_dispatch__":
            let_through, frame.f_trace_lines = 1, False
            return on_return
        if is_foreign(frame) and any(map(_is_torchs, frame.f_locals.values())):
            raise refuse(f"uses `{frame.f_code.co_qualname}`, which a trial cannot copy")
        return None

    def on_return(frame: FrameType, event: str, _: Any) -> Any:
        nonlocal let_through
        let_through = event != "return"
        return on_return

    before = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(before)


def _is_torchs(value: Any) -> bool:
    values = value if type(value) is tuple else (value,)  # As for `*args`.
    return any(contents.is_a(each, (Tensor, nn.Module, enum.Enum)) for each in values)


@final
class CustomOperators:
    """Runs a copy of an operator that is written in Python, where that is possible.

    An operator declares that it only computes its results, so what it counts or caches is its own
    business. But the copy leaves no trace, and shows which switches it reads.
    """

    def __init__(self) -> None:
        self._sandbox = Sandbox(access, Tensor.detach, stand_in=stand_in)
        self._sandbox.put(print, lambda *_, **__: None)
        self._bodies: list[Any] = []
        self._changed: set[str] = set()

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors = tensors_in(args) if op.namespace != "aten" else ()
        if tensors and (body := compat.tracing.body_of(op, tensors[0])) is not None:
            with suppress(Tripped):
                result = self._sandbox.copy(body)(*args, **kwargs)
                self._bodies.append(body)
                self._changed.update(change.name for change in self._sandbox.changes())
                return result
        return op(*args, **kwargs)

    def close(self) -> tuple[list[Variable], list[Any]]:
        """The variables and objects to watch. If it keeps state, only plain switches are."""
        variables, bodies = list(self._sandbox.variables.values()), self._bodies
        self._sandbox.close()
        if not self._changed:
            return variables, bodies
        steady = [(scope, name) for scope, name in variables if name not in self._changed]
        return [
            (s, name) for s, name in steady if contents.is_a(s.get(name), contents.CONSTANTS)
        ], []
