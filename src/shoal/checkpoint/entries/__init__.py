"""What a checkpoint has an entry for: how each kind is read, checked, resized and loaded."""

from collections.abc import Iterable
from typing import Any

from torch import Generator, Tensor, nn
from torch.optim import Optimizer

from shoal import compat
from shoal.checkpoint.entries.entry import Entry
from shoal.checkpoint.entries.plain import (
    GeneratorEntry,
    LoaderEntry,
    ObjectEntry,
    TensorEntry,
    VariableEntry,
)
from shoal.checkpoint.entries.prepared import (
    AlgorithmEntry,
    GradientsEntry,
    ModelEntry,
    OptimizerEntry,
)
from shoal.checkpoint.entries.random import RandomEntry
from shoal.data.loader import Loader
from shoal.replicas.variables import Variable
from shoal.strategies.local import LocalReplicas

_KINDS: list[tuple[type, type[Entry]]] = [
    (Variable, VariableEntry),
    (Loader, LoaderEntry),
    (Tensor, TensorEntry),
    (Generator, GeneratorEntry),
]
_FIRST = ["model", "optimizer", "algorithm"]  # Each rests on the one before.


def entries_for(objects: dict[str, Any], local: LocalReplicas) -> list[Entry]:
    entries: list[Entry] = [random := RandomEntry("shoal-random", None, local)]
    for name, thing in objects.items():
        entries += entries_of(name, thing, local)
    for entry in entries:
        if isinstance(entry, OptimizerEntry):
            entry.models = [each for each in entries if isinstance(each, ModelEntry)]
    random.resumes_training = any(entry.kind in ("optimizer", "dataset") for entry in entries)
    return in_loading_order(entries)


def entries_of(name: str, thing: Any, local: LocalReplicas) -> list[Entry]:
    if isinstance(thing, nn.Module):
        thing = compat.uncompiled_module(thing)
        is_ddp = isinstance(thing, nn.parallel.DistributedDataParallel)
        model = ModelEntry(name, thing.module if is_ddp else thing, local)
        return [model, AlgorithmEntry(f"{name}-algorithm", model, local)]
    if isinstance(thing, Optimizer):
        optimizer = OptimizerEntry(name, thing, local)
        return [optimizer, GradientsEntry(f"{name}-gradients", optimizer, local)]
    kind = next((kind for base, kind in _KINDS if isinstance(thing, base)), ObjectEntry)
    return [kind(name, thing, local)]


def in_loading_order(entries: list[Entry]) -> list[Entry]:
    """It is the same in every process."""
    return sorted(entries, key=lambda e: ([*_FIRST, e.kind].index(e.kind), e.name))


def refuse_foreign_shards(entries: Iterable[Entry]) -> None:
    for entry in entries:
        entry.refuse_foreign_shards()
