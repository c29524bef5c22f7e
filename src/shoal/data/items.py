"""Whether every process's map-style dataset has the same item at each index.

Each loads a few items from a copy, with the random streams seeded alike, and all compare sketches
of their fields. A field may differ for innocent reasons: it is drawn from a source that cannot be
seeded, or it names the host. So one counts only if it repeats when read again, and varies by item.
The dataset's *tables*, such as its list of files, settle what the items leave in doubt.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from shoal.base.errors import CheckpointError, name_replicas
from shoal.data.plain import chain, length_of
from shoal.data.probe import Habits, probe
from shoal.data.splitting import fields_of
from shoal.data.workers import Workers
from shoal.groups.calls import named
from shoal.groups.group import Group
from shoal.groups.messages import all_gather_json
from shoal.state.contents import named_parts
from shoal.tensors.digests import digest

_ITEMS = 8
_READS = 6  # Of each item, once replicas differ. An unseeded coin must land alike in all to pass.
_MEANS = 16  # That stand for an array of floats.
_COMPARING = named("comparing a few items of the dataset")
_TABLES: tuple[Any, ...] = (list, tuple, np.ndarray, Tensor)
_ADDRESS = re.compile(r"0x[0-9a-f]{6,}")

# A leaf in brief: what must be equal, how far the rest may differ, and the rest.
_Sketch = tuple[str, float, list[float]]
_Fields = dict[str, list[_Sketch | None]]  # By a field's path, its sketch in each item.
_Readings = tuple[list[_Fields], Habits | None]  # It has no habits if no item could be read.


class _Field(NamedTuple):
    """One field, as the processes have it."""

    everyone: list[list[_Sketch | None]]

    @property
    def varies_by_item(self) -> bool:
        known = [[each for each in own if each] for own in self.everyone]
        return any(not _is_close(own[0], each) for own in known for each in own)

    @property
    def is_text(self) -> bool:
        return any(each and each[0].startswith("text") for each in self.everyone[0])

    @property
    def is_array(self) -> bool:
        return any(each and len(each[2]) > 1 for each in self.everyone[0])

    @property
    def dissenters(self) -> set[int]:
        """The processes that have it otherwise than the first."""
        first = self.everyone[0]
        return {i for i, own in enumerate(self.everyone) if not all(map(_is_close, first, own))}


class Findings(NamedTuple):
    """What the processes' copies of a dataset have shown. All have the same."""

    difference: str | None = None  # Who holds other items than the first process, in words.
    habits: Habits = Habits()
    is_read: bool = True  # Whether every process could read some item.
    is_repeatable: bool = True  # Whether the same seeds gave all the same numbers.


def examine(loader: DataLoader[Any], workers: Group) -> Findings:
    """Every process calls this. The dataset's lengths must be known to agree.

    The dataset and the random streams are left as they were.
    """
    if workers.size == 1 or not length_of(loader.dataset):
        return Findings()
    tables = _exchange(workers, _sketch_tables(loader.dataset))
    reads, own = _read(loader, 1)
    everyone = all_gather_json(workers, _COMPARING, [*(own or Habits()), own is not None])
    states, draws, are_inert, are_read = zip(*everyone, strict=True)
    habits = Habits(next(filter(None, states), None), any(draws), all(are_inert))
    items = _exchange(workers, reads[0])
    is_repeatable = not any(field.dissenters and not field.is_text for field in items.values())
    is_in_doubt = not items or any(field.dissenters for field in items.values())
    if items and is_in_doubt:
        again, _ = _read(loader, _READS)
        erratic = [
            path
            for path, first in reads[0].items()
            if any(path not in read or _Field([first, read[path]]).dissenters for read in again)
        ]
        for path in set().union(*all_gather_json(workers, _COMPARING, erratic)):
            items.pop(path, None)
    dissenters = _judge([*items.values()], [*tables.values()]) if is_in_doubt else set()
    others = name_replicas(replica for i in dissenters for replica in workers.members[i])
    difference = f"a few items, read by the same indices, differ between replica 0 and {others}"
    return Findings(difference if dissenters else None, habits, all(are_read), is_repeatable)


class ItemState:
    """Refuses to resume a dataset whose `__getitem__` keeps state, unless that was restored too."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._at_first = self._digest(loader)

    def require_restored(self, loader: DataLoader[Any], is_mid_pass: bool) -> None:
        if loader.num_workers and not loader.persistent_workers and not is_mid_pass:
            return  # New workers begin every pass with the dataset as it is here.
        is_restored = not loader.num_workers and self._digest(loader) != self._at_first
        if not is_restored and (state := _find_state_in_items(loader)):
            raise CheckpointError(
                f"This loader cannot resume: its dataset's items depend on state, in {state}, that "
                "was not restored. Make an item depend only on its index and on what the loop "
                "sets; or use no loader workers, and give the Checkpointer the dataset, with a "
                "`state_dict` and a `load_state_dict`."
            )

    @staticmethod
    def _digest(loader: DataLoader[Any]) -> int:
        datasets = chain(loader.dataset, "dataset")
        return digest([each.state_dict() for each in datasets if hasattr(each, "state_dict")])


def items_draw(loader: DataLoader[Any]) -> bool:
    """Whether loading an item draws from the global random streams, as augmentation does."""
    habits = _read(loader, 1)[1] if length_of(loader.dataset) else None
    return habits is not None and habits.draws


def _find_state_in_items(loader: DataLoader[Any]) -> str | None:
    """Where the dataset keeps state that its items depend on, if it does. A cache is not such."""
    if not length_of(loader.dataset):
        return None
    (first, *_), habits = _read(loader, 1)
    if habits is None or habits.state is None:
        return None
    (again, *later), _ = _read(loader, _READS)
    # A field that two fresh copies do not agree on is random, which says nothing about state.
    steady = [path for path in first if again.get(path) == first[path]]
    has_moved = any(read.get(path) != first[path] for read in later for path in steady)
    return habits.state if has_moved or not first else None


def _judge(items: list[_Field], tables: list[_Field]) -> set[int]:
    """The processes whose items are others, given fields that repeat when they are read again."""
    tables = [field for field in tables if field.varies_by_item]
    items = [field for field in items if field.varies_by_item] or items
    # Where the pixels or features agree, a name that differs is only the host's name for them.
    is_confirmed = any(field.is_array and not field.dissenters for field in items)
    witnesses = [field for field in tables if not (is_confirmed and field.is_text)]
    if all(field.dissenters for field in items):
        witnesses += items
    elif not tables:
        # Labels may agree though the images do not. But if the tables agree too, it is likelier
        # that each replica augments the same image by a seed of its own.
        witnesses += [field for field in items if not field.is_text]
    return set().union(*(field.dissenters for field in witnesses))


def _exchange(workers: Group, mine: _Fields) -> dict[str, _Field]:
    """The fields that every process has."""
    everyone = all_gather_json(workers, _COMPARING, mine)
    common = [path for path in everyone[0] if all(path in theirs for theirs in everyone)]
    return {path: _Field([theirs[path] for theirs in everyone]) for path in common}


# ---- Reading ----


def _read(loader: DataLoader[Any], times: int) -> _Readings:
    """Read where the loader would, since `worker_init_fn` may be what makes that possible."""
    read = partial(_read_copy, loader.dataset)
    with suppress(Exception):  # If it matters, the loop will meet the same error, and say more.
        if not loader.num_workers:
            return read(times)
        worker = Workers(loader, read, num_workers=1, pin_memory=False, persistent_workers=False)
        [readings] = worker.start(iter([times]), seed=0)
        return readings  # type: ignore[no-any-return]
    return [{}] * times, None


def _read_copy(dataset: Any, times: int) -> _Readings:
    with torch.device("cpu"):
        reads, habits = probe(dataset, _spread(len(dataset)), times, _sketch_fields)
    is_read = habits.state or any(item is not None for item in reads[0])
    sketches = [_by_field([item or {} for item in items]) for items in reads]
    return sketches, habits if is_read else None


def _sketch_tables(dataset: Any) -> _Fields:
    """Some entries of each list or array in which a dataset keeps one entry a row."""
    parts = list(named_parts(dataset))
    fields: _Fields = {}
    lengths = {length_of(part) for _, part in parts if part is dataset or isinstance(part, Dataset)}
    for path, part in parts:
        for kind in _TABLES:
            with suppress(Exception):  # Such as a scalar's lack of a length.
                if isinstance(part, kind) and len(part) in lengths:
                    entry = partial(kind.__getitem__, part)  # A subclass's own may load the item.
                    rows = [_sketch_fields(entry(index), path) for index in _spread(len(part))]
                    fields |= _by_field(rows)
    return fields


def _spread(length: int) -> list[int]:
    """Indices from the first to the last, at uneven intervals so as not to match a period."""
    if length <= _ITEMS:
        return list(range(length))
    return sorted({length - 1, *(int(i * 0.618034 % 1 * length) for i in range(_ITEMS - 1))})


def _by_field(items: Sequence[dict[str, _Sketch]]) -> _Fields:
    return {path: [item.get(path) for item in items] for item in items for path in item}


# ---- Sketches ----


def _sketch_fields(item: Any, prefix: str = "") -> dict[str, _Sketch]:
    sketches = {f"{prefix}{path}": _sketch(field) for path, field in fields_of(item)}
    return {path: sketch for path, sketch in sketches.items() if sketch is not None}


def _sketch(leaf: Any) -> _Sketch | None:
    if isinstance(leaf, (str, PurePath)):  # Hosts may keep the same files in different places.
        return f"text {digest(_ADDRESS.sub('', str(leaf).rpartition('/')[2]))}", 0, []
    if isinstance(leaf, (bytes, int)) or (type(leaf) is list and {*map(type, leaf)} == {int}):
        return str(digest(leaf)), 0, []
    if isinstance(leaf, float) or hasattr(leaf, "__array_interface__"):  # As images have.
        with suppress(TypeError, ValueError):  # It holds no numbers.
            leaf = torch.from_numpy(np.array(leaf, order="C"))
    if not isinstance(leaf, Tensor) or leaf.is_nested or leaf.is_meta:
        return None
    # Hosts may round differently, also when they decode an image.
    is_image = leaf.dtype == torch.uint8 and leaf.ndim > 1 and leaf.numel() > _MEANS**2
    if not (leaf.is_floating_point() or is_image) or leaf.layout != torch.strided:
        return str(digest(leaf.cpu())), 0, []
    values = leaf.detach().cpu().double().flatten().nan_to_num(0, 0, 0)
    scale = values.abs().mean().item() if len(values) else 0
    means = [part.mean().item() for part in values.chunk(_MEANS) if len(part)]
    return str(tuple(leaf.shape)), scale * (1e-3 if leaf.itemsize > 2 else 1e-2), means


def _is_close(one: _Sketch | None, other: _Sketch | None) -> bool:
    """An item that one of them could not read is no evidence."""
    if one is None or other is None:
        return True
    tolerance = max(one[1], other[1], 1e-12)
    gaps = (abs(a - b) for a, b in zip(one[2], other[2], strict=True))
    return one[0] == other[0] and all(gap <= tolerance for gap in gaps)
