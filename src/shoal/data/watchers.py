"""How loaders tell checkpointers of themselves, so that one which nobody named is saved too."""

from typing import Any, Protocol
from weakref import WeakSet


class Watcher(Protocol):
    @property
    def is_listening(self) -> bool:
        """Whether the running code is its script, and not a thread or a forked child."""

    def on_creation(self, loader: Any) -> None: ...

    def on_pass(self, loader: Any) -> None:
        """A pass is about to begin. A state that is loaded now still applies to it."""

    def on_resuming(self, loader: Any, is_spent: bool) -> bool:
        """A restored pass is taken up. If it has no batch left, this may say to begin the next."""


_watchers = WeakSet[Watcher]()
add, discard = _watchers.add, _watchers.discard


def listening() -> list[Watcher]:
    return [each for each in _watchers if each.is_listening]


def on_creation(loader: Any) -> None:
    for watcher in listening():
        watcher.on_creation(loader)


def on_pass(loader: Any) -> None:
    for watcher in listening():
        watcher.on_pass(loader)


def on_resuming(loader: Any, is_spent: bool) -> bool:
    answers = [watcher.on_resuming(loader, is_spent) for watcher in listening()]
    return any(answers)
