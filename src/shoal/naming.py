"""Name scopes, variable scopes and get-or-create, as in TensorFlow."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from torch.profiler import record_function

from shoal.replicas.context import scoped, state
from shoal.replicas.variables import get_variable

__all__ = ["get_variable", "label", "name_scope", "variable_scope"]


def name_scope(name: str | None, default_name: str | None = None) -> AbstractContextManager[None]:
    """Prefix labels, and variables made by `shoal.Variable`, with `name` or else `default_name`."""
    return _scope("name", name or default_name)


def variable_scope(name: str) -> AbstractContextManager[None]:
    """As `name_scope`, and also for the variables of `get_variable`."""
    return _scope("variable", name)


@contextmanager
def label(name: str) -> Iterator[str]:
    """Mark a block for torch's profiler, and yield its full name, such as "main/replica_1/a"."""
    full_name = scoped(name, "name", "variable", "replica")
    with record_function(full_name):
        yield full_name


@contextmanager
def _scope(kind: str, name: str | None) -> Iterator[None]:
    if not name or not isinstance(name, str):
        raise ValueError(f"A scope needs a name, such as 'encoder', not {name!r}.")
    before = state.scopes
    state.scopes = (*before, (kind, name))
    try:
        yield
    finally:
        state.scopes = before
