"""The positions of the loaders that a checkpointer was not given, plain ones included."""

import ast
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
from shoal.checkpoint.entries.plain import is_mid_pass, size_misfits
from shoal.checkpoint.script.loops import Loop, callers
from shoal.checkpoint.script.steering import filters_its_items
from shoal.cluster.loader_workers import outlast_signals
from shoal.data.carried import outline
from shoal.data.dataset import DistributedDataset
from shoal.data.items import items_draw
from shoal.data.loader import Loader, listening, watchers
from shoal.data.plain import TORCHS_SAMPLERS, is_map_style, length_of, sampler_class
from shoal.data.position import Cursor, Position
from shoal.data.replay import Order, ReplayingLoader

KINDS = (DataLoader, Loader)

_SKIPPED_TWICE = (
    "The loader went on from the saved position, and the script then skipped batches as well, or "
    "had fetched some ahead that it never trained on. Delete the code that skips them, fetch ahead "
    "only with `num_workers`, and count accumulated batches without `enumerate`."
)
_WORKERS_DRAW = (
    "A plain loader cannot resume if its workers persist and its dataset draws random numbers. "
    "Write `loader = shoal.distribute(loader)`, or drop `persistent_workers`."
)


@dataclass
class _Known:
    key: str  # The same in another run.
    lasts: bool | None  # False if the loop makes it anew each time. None if that is not known.
    most_fetched: int = 0  # For one step; and for one in the middle of a pass, once one is seen.
    is_steady: bool = False  # Whether one has been.
    fetched: int = 0  # By the last step.
    is_resuming: bool = False


@final
class Loaders:
    """One checkpointer's. `on_resuming` is asked by each loader that takes up a pass."""

    def __init__(self, loops: Callable[[], list[Loop]], on_resuming: Callable[..., bool]) -> None:
        self._loops, self._on_resuming = loops, on_resuming
        self._known = weakref.WeakKeyDictionary[Loader, _Known]()
        self._numbers = Counter[str]()
        self._unclaimed: list[dict[str, Any]] = []
        self._training: set[ast.AST] = set()  # The innermost loops around steps.
        self._has_met = True  # Any loader, since the last step.
        self._has_spent = False  # Whether one was restored at its end, since the last step.
        self._thread, self._creator = threading.get_ident(), forks.Creator()
        _follow_plain_loaders()
        watchers.add(self)

    def close(self) -> None:
        watchers.discard(self)

    def is_listening(self) -> bool:
        return self._creator.is_running and threading.get_ident() == self._thread

    def add_all(self, found: list[Any]) -> None:
        """Those that the script's variables hold."""
        inner = {id(each._plain) for each in found if not isinstance(each, DataLoader)}
        for each in found:
            if not isinstance(each, DataLoader):
                self._add(each, lasts=True)
            elif id(each) not in inner:
                self._add(_Plain.of(each), lasts=True)

    def meet(self, loader: Loader, is_new: bool) -> None:
        self._has_met = True
        self._add(loader, lasts=not self._loops() if is_new else None)

    def on_resuming(self, loader: Loader, is_spent: bool) -> bool:
        known = self._known[loader]
        known.fetched, known.is_resuming = loader._fetched, True
        self._has_spent |= is_spent
        return self._on_resuming(is_spent, isinstance(loader, ReplayingLoader))

    def is_looping(self, cursor: Cursor, is_in_use: bool) -> bool:
        return any(
            loop.begins_turn(cursor.lines.get(id(loop.frame), 0))
            or (is_in_use and loop.node in self._training)
            for loop in self._loops()
        )

    def before_step(self, is_only_optimizer: bool) -> None:
        """Between the steps of several optimizers, the number of batches may vary."""
        if self._has_met:
            self._has_met = False
            self._training.update(loop.node for loop in self._loops()[:1])
        # At an epoch's end, a `zip` drops a batch of the loaders before the one that runs out.
        has_spent, self._has_spent = self._has_spent, False
        for loader, known in self._known.items():
            fetched, known.fetched = loader._fetched - known.fetched, loader._fetched
            is_resuming, known.is_resuming = known.is_resuming and not has_spent, False
            has_skipped = is_resuming and 0 < known.most_fetched < fetched and not loader._outer
            if has_skipped and not any(filters_its_items(each.node) for each in self._loops()[:1]):
                refuse("restarted_loop", _SKIPPED_TWICE, CheckpointError)
            # Code that fetches ahead takes more for a pass's first step, and again on a resume.
            cursor = loader._open if is_only_optimizer else None
            is_inside = cursor and 0 < fetched < cursor.position.batches - cursor.start.batches
            if is_inside and not known.is_steady and loader._position().batches != loader._length():
                known.is_steady, known.most_fetched = True, fetched
            elif is_inside or not known.is_steady:
                known.most_fetched = max(known.most_fetched, fetched)

    def states(self, named: Container[int]) -> list[dict[str, Any]]:
        """Of those that the script does not make afresh as they are."""
        saved = []
        for loader, known in self._known.items():
            if id(loader) not in named and (state := loader._state(ends_left_pass=True)):
                lasts = state["epoch"] > 1 if known.lasts is None else known.lasts
                if is_mid_pass(state) or lasts:
                    sizes = _sizes(loader) if is_mid_pass(state) else {}
                    facts = {"key": known.key, "sizes": sizes, "most_fetched": known.most_fetched}
                    saved.append(facts | {"state": state})
        return saved + self._unclaimed

    def load(self, saved: list[dict[str, Any]], named: Container[int]) -> None:
        """A state waits for a loader that the script has yet to make or use."""
        self._unclaimed = list(saved)
        for loader, known in [*self._known.items()]:
            if id(loader) not in named:
                self._claim(loader, known)

    def _add(self, loader: Loader, lasts: bool | None) -> None:
        if loader not in self._known:
            plain = loader._plain
            parts = [getattr(plain, name, None) for name in ("dataset", "sampler")]
            key = " ".join([*(type(each).__name__ for each in parts), str(length_of(parts[0]))])
            key += " per replica" * isinstance(loader, DistributedDataset)
            if lasts:
                self._numbers[key] += 1
                key += f" #{self._numbers[key]}"
            self._known[loader] = known = _Known(key, lasts)
            self._claim(loader, known)

    def _claim(self, loader: Loader, known: _Known) -> None:
        keys = [each["key"] for each in self._unclaimed]
        if known.key not in keys:
            return
        saved = self._unclaimed.pop(keys.index(known.key))
        for misfit in size_misfits(saved["sizes"], _sizes(loader)):
            message = f"A loader was {misfit}. Build it as it was until that epoch has ended."
            return refuse("lost_state", message, CheckpointError)
        known.most_fetched = saved["most_fetched"]
        loader.load_state_dict(saved["state"])


def _sizes(loader: Loader) -> dict[str, int | None]:
    batches = {"number of batches": loader._length()} if isinstance(loader, ReplayingLoader) else {}
    return loader.sizes_behind_position() | batches


@final
class _Plain(ReplayingLoader):
    """A `DataLoader` that Shoal was not given."""

    _all: ClassVar = weakref.WeakKeyDictionary[DataLoader[Any], "_Plain"]()

    @classmethod
    def of(cls, plain: DataLoader[Any]) -> "_Plain":
        if plain not in cls._all:
            cls._all[plain] = cls(weakref.ref(plain))
        return cls._all[plain]

    def _state(self, ends_left_pass: bool) -> dict[str, Any]:
        """Empty if the next pass would be the same without it, so that one replica may evaluate."""
        state = super()._state(ends_left_pass)
        matters = state["order"] or state["generators"] or state["carried"]
        return state if matters or self._plain.persistent_workers else {}

    def _order(self, cursor: Cursor, mark: Any = None) -> Order:
        is_settled = sampler_class(self._plain) in TORCHS_SAMPLERS
        return super()._order(cursor, None if is_settled else lambda batch: outline(batch) or 0)

    def _require_resumable(self, start: Position) -> None:
        plain = self._plain
        if plain.persistent_workers and start.passes:
            if is_map_style(plain) and items_draw(plain):
                refuse("lost_state", _WORKERS_DRAW, CheckpointError)
            with self._streams().set_aside(), self._carried.set_aside():
                self._items(start)  # Only the first pass draws a seed for the workers.
        super()._require_resumable(start)

    def _items(self, start: Position) -> Iterator[Any]:
        outlast_signals(self._plain)
        return compat.loading.begin_pass(self._plain)


@functools.cache
def _follow_plain_loaders() -> None:
    @functools.wraps(compat.loading.begin_pass)
    def begin_pass(loader: DataLoader[Any]) -> Any:
        if listening() and not _is_for_shoal():
            return iter(_Plain.of(loader))
        return compat.loading.begin_pass(loader)

    DataLoader.__iter__ = begin_pass  # type: ignore[method-assign]


def _is_for_shoal() -> bool:
    """Whether the pass is part of a loader whose position is kept already."""
    keepers = "shoal.data.", "shoal.whole.loading."
    return any(
        str(f.f_globals.get("__name__")).startswith(keepers) for f in callers(sys._getframe())
    )
