"""What a checkpoint has an entry for: how each kind is read, checked, resized and loaded."""

from typing import Any

from torch import nn
from torch.optim import Optimizer

from shoal.base import compat
from shoal.checkpoint.entries.entry import Entry
from shoal.checkpoint.entries.plain import DatasetEntry, ObjectEntry, RandomEntry, VariableEntry
from shoal.checkpoint.entries.prepared import AlgorithmEntry, ModelEntry, OptimizerEntry
from shoal.data.dataset import DistributedDataset
from shoal.strategies.local import LocalReplicas
from shoal.values.variables import Variable

_KINDS: list[tuple[type, type[Entry]]] = [
    (Optimizer, OptimizerEntry),
    (Variable, VariableEntry),
    (DistributedDataset, DatasetEntry),
]
_ORDER = ["object", "model", "optimizer", "algorithm", "variable", "dataset", "random"]


def entries_for(objects: dict[str, Any], local: LocalReplicas) -> list[Entry]:
    """In the order in which they load: first what may fail, and each after what it rests on."""
    entries: list[Entry] = [RandomEntry("shoal-random", None, local)]
    for name, thing in objects.items():
        if isinstance(thing, nn.Module):
            thing = compat.uncompiled_module(thing)
            is_ddp = isinstance(thing, nn.parallel.DistributedDataParallel)
            model = ModelEntry(name, thing.module if is_ddp else thing, local)
            entries += [model, AlgorithmEntry(f"{name}-algorithm", model, local)]
        else:
            kind = next((kind for base, kind in _KINDS if isinstance(thing, base)), ObjectEntry)
            entries.append(kind(name, thing, local))
    return sorted(entries, key=lambda entry: (_ORDER.index(entry.kind), entry.name))
