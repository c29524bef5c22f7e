"""The positions of the loaders that a checkpointer was not given, plain ones included."""

import functools
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, final

from torch.utils.data import DataLoader

from shoal import compat
from shoal.base import forks
from shoal.base.errors import CheckpointError
from shoal.base.refusals import refuse
from shoal.checkpoint.script.loops import callers
from shoal.cluster.loader_workers import outlast_signals
from shoal.data import watchers
from shoal.data.carried import outline
from shoal.data.dataset import DistributedDataset
from shoal.data.items import items_draw
from shoal.data.source import length_of
from shoal.whole.loading.loader import DistributedLoader
from shoal.whole.loading.order import Order
from shoal.whole.loading.position import Pass, ResumableLoader

KINDS = (DataLoader, DistributedLoader, DistributedDataset)

_SKIPPED_TWICE = (
    "The loader went on from the saved position, and the script then skipped batches as well. "
    "Delete the code that skips them, and count accumulated batches without `enumerate`."
)
_WORKERS_DRAW = (
    "A plain loader cannot resume if its workers persist and its dataset draws random numbers. "
    "Write `loader = shoal.distribute(loader)`, or drop `persistent_workers`."
)

_Loader = ResumableLoader | DistributedDataset


@dataclass
class _Known:
    key: str  # The same in another run.
    lasts: bool | None  # False if the loop makes it anew each time. None if that is not known.
    most_fetched: int = 0  # For one step.
    fetched: int = 0  # By the last step.
    is_resuming: bool = False


@final
class Loaders:
    """One checkpointer's. `on_resuming` is asked by each loader that takes up a pass."""

    def __init__(self, is_in_loop: Callable[[], bool], on_resuming: Callable[..., bool]) -> None:
        self._is_in_loop, self._on_resuming = is_in_loop, on_resuming
        self._known = weakref.WeakKeyDictionary[_Loader, _Known]()
        self._numbers = Counter[str]()
        self._unclaimed: list[dict[str, Any]] = []
        self._thread, self._creator = threading.get_ident(), forks.Creator()
        _follow_plain_loaders()
        watchers.add(self)

    def close(self) -> None:
        watchers.discard(self)

    @property
    def is_listening(self) -> bool:
        return self._creator.is_running and threading.get_ident() == self._thread

    def add_all(self, found: list[Any]) -> None:
        """Those that the script's variables hold."""
        inner = {id(_plain_of(each)) for each in found if not isinstance(each, DataLoader)}
        for each in found:
            if not isinstance(each, DataLoader):
                self._add(each, lasts=True)
            elif id(each) not in inner:
                self._add(_Plain.of(each), lasts=True)

    def on_creation(self, loader: _Loader) -> None:
        self._add(loader, lasts=not self._is_in_loop())

    def on_pass(self, loader: _Loader) -> None:
        self._add(loader, lasts=None)

    def on_resuming(self, loader: _Loader, is_spent: bool) -> bool:
        known = self._known[loader]
        known.fetched, known.is_resuming = loader._fetched, not is_spent
        return self._on_resuming(is_spent, isinstance(loader, ResumableLoader))

    def before_step(self) -> None:
        for loader, known in self._known.items():
            fetched, known.fetched = loader._fetched - known.fetched, loader._fetched
            is_resuming, known.is_resuming = known.is_resuming, False
            if is_resuming and 0 < known.most_fetched < fetched:
                refuse("restarted_loop", _SKIPPED_TWICE, CheckpointError)
            known.most_fetched = max(known.most_fetched, fetched)

    def states(self, named: Container[int]) -> list[dict[str, Any]]:
        """Of those that the script does not make afresh as they are."""
        saved = []
        for loader, known in self._known.items():
            if id(loader) not in named and (state := loader._state(ends_left_pass=True)):
                is_mid_pass = bool(state.get("order") or state.get("batches"))
                lasts = state["epoch"] > 1 if known.lasts is None else known.lasts
                if is_mid_pass or lasts:
                    sizes = _sizes(loader) if is_mid_pass else {}
                    facts = {"key": known.key, "sizes": sizes, "most_fetched": known.most_fetched}
                    saved.append(facts | {"state": state})
        return saved + self._unclaimed

    def load(self, saved: list[dict[str, Any]], named: Container[int]) -> None:
        """A state waits for a loader that the script has yet to make or use."""
        self._unclaimed = list(saved)
        for loader, known in [*self._known.items()]:
            if id(loader) not in named:
                self._claim(loader, known)

    def _add(self, loader: _Loader, lasts: bool | None) -> None:
        if loader not in self._known:
            plain = _plain_of(loader)
            parts = [getattr(plain, name, None) for name in ("dataset", "sampler")]
            key = " ".join([*(type(each).__name__ for each in parts), str(length_of(parts[0]))])
            key += " per replica" * isinstance(loader, DistributedDataset)
            if lasts:
                self._numbers[key] += 1
                key += f" #{self._numbers[key]}"
            self._known[loader] = known = _Known(key, lasts)
            self._claim(loader, known)

    def _claim(self, loader: _Loader, known: _Known) -> None:
        keys = [each["key"] for each in self._unclaimed]
        if known.key not in keys:
            return
        saved = self._unclaimed.pop(keys.index(known.key))
        for name, size in _sizes(loader).items():
            if (then := saved["sizes"].get(name, size)) != size:
                message = (
                    f"A loader was saved in mid-epoch, when the {name} was {then} and not {size}. "
                    "Build it as it was until that epoch has ended."
                )
                return refuse("lost_state", message, CheckpointError)
        known.most_fetched = saved["most_fetched"]
        loader.load_state_dict(saved["state"])


def _plain_of(loader: _Loader) -> Any:
    return loader._source.loader if isinstance(loader, DistributedDataset) else loader._plain


def _sizes(loader: _Loader) -> dict[str, int | None]:
    if isinstance(loader, DistributedDataset):
        return loader._source.sizes_behind_position()
    return loader.sizes_behind_position() | {"number of batches": length_of(loader._plain)}


@final
class _Plain(ResumableLoader):
    """A `DataLoader` that Shoal was not given. To resume, it loads the pass again up to there."""

    _all: ClassVar = weakref.WeakKeyDictionary[DataLoader[Any], "_Plain"]()

    def __init__(self, plain: DataLoader[Any]) -> None:
        self._reference = weakref.ref(plain)
        super().__init__()

    @classmethod
    def of(cls, plain: DataLoader[Any]) -> "_Plain":
        return cls._all.get(plain) or cls._all.setdefault(plain, cls(plain))

    @property
    def _plain(self) -> Any:
        return self._reference()

    def _state(self, ends_left_pass: bool) -> dict[str, Any]:
        """Empty if the next pass would be the same without it, so that one replica may evaluate."""
        state = super()._state(ends_left_pass)
        matters = state["order"] or state["generators"] or state.get("carried")
        return state if matters or self._plain.persistent_workers else {}

    def _new_order(self, begin: Callable[[], Iterator[Any]], saved: Any) -> Order:
        if self._has_torchs_sampler:
            return Order(begin, self._streams(), saved, lambda batch: 0, is_settled=True)
        return Order(begin, self._streams(), saved, lambda batch: outline(batch) or 0)

    def _take_up(self, restored: Any) -> Any:
        plain = self._plain
        if plain.persistent_workers and self._passes:
            if self._has_sampler and items_draw(plain):
                refuse("lost_state", _WORKERS_DRAW, CheckpointError)
            with self._streams().set_aside(), self._carried.set_aside():
                self._items()  # Only the first pass draws a seed for the workers.
        return super()._take_up(restored)

    def _items(self) -> Iterator[Any]:
        outlast_signals(self._plain)
        return compat.loading.begin_pass(self._plain)


@functools.cache
def _follow_plain_loaders() -> None:
    @functools.wraps(compat.loading.begin_pass)
    def begin_pass(loader: DataLoader[Any]) -> Any:
        if watchers.listening() and not _is_for_shoal():
            return Pass(_Plain.of(loader))
        return compat.loading.begin_pass(loader)

    DataLoader.__iter__ = begin_pass  # type: ignore[method-assign]


def _is_for_shoal() -> bool:
    """Whether the pass is part of a loader whose position is kept already."""
    keepers = "shoal.data.", "shoal.whole.loading."
    return any(
        str(f.f_globals.get("__name__")).startswith(keepers) for f in callers(sys._getframe())
    )
