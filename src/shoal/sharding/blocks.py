"""Choosing a model's units, and the one that each parameter belongs to."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import combinations, takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shoal import compat
from shoal.base.arguments import module_classes
from shoal.compat.sharding import is_shard

Shard = bool | type[nn.Module] | Collection[type[nn.Module]]  # What `shard=` takes.
Classes = tuple[type[nn.Module], ...]

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_SMALL_LAYER = 1 << 21  # Parameters. Up to here, a layer is not worth an exchange of its own.


class Layout(NamedTuple):
    """A unit goes by its module. The dicts list a module before those inside it."""

    parameters: dict[nn.Module, list[nn.Parameter]]  # Of each unit.
    needs: dict[nn.Module, list[nn.Module]]  # The units to gather for a call, the outermost first.
    around: dict[nn.Module, list[nn.Module]]  # The units that each is in, or is.


def read_classes(shard: Any) -> Classes | None:
    """The classes that `shard=` names; None if Shoal is to find the blocks."""
    if shard is True:
        return None
    if (classes := module_classes(shard)) is None:
        raise TypeError(
            f"`shard` takes True, or the classes of the blocks, not {shard!r:.80}: "
            "`shard=(EncoderLayer, DecoderLayer)`."
        )
    return classes


def find_blocks(model: nn.Module, classes: Classes | None) -> set[nn.Module]:
    if classes is None:
        repeated = set(_repeated(model, Counter(map(type, model.modules()))))
        return repeated | set(_large_layers(model, repeated))
    blocks = {each for each in model.modules() if isinstance(each, classes) and _is_called(each)}
    for kind in classes:
        if not any(isinstance(block, kind) for block in blocks):
            raise ValueError(
                f"`shard` names {kind.__name__}, but the model has no such module with a "
                "`forward`. Name the class of its repeated blocks, or pass `shard=True`."
            )
    return blocks


def _repeated(parent: nn.Module, counts: Counter[type]) -> Iterator[nn.Module]:
    """The outermost members of containers whose class occurs again.

    What is inside a block may differ by replica, as a mixture's experts do, and a module that is
    only an attribute may be read without being called, as a tied embedding is.
    """
    siblings = Counter(map(type, parent.children()))
    for child in parent.children():
        kind = type(compat.uncompiled_module(child))
        is_layer = next(child.children(), None) is None
        is_repeated = (siblings if is_layer else counts)[kind] > 1
        if isinstance(parent, _CONTAINERS) and is_repeated and _is_called(child):
            yield compat.uncompiled_module(child)
        else:
            yield from _repeated(child, counts)


def _large_layers(model: nn.Module, blocks: set[nn.Module]) -> Iterator[nn.Module]:
    """An embedding or a head that outweighs every block would otherwise be whole throughout."""
    largest = max([_SMALL_LAYER, *map(_size, blocks)])
    for module in model.modules():
        if isinstance(module, (nn.Embedding, nn.Linear)) and _size(module) > largest:
            yield module


def _size(module: nn.Module) -> int:
    return sum(each.numel() for each in module.parameters())


def _can_be_cut(parameter: nn.Parameter) -> bool:
    is_dense = parameter.layout is torch.strided and compat.holds_own_data(parameter)
    return is_shard(parameter) or (is_dense and parameter.ndim > 0 and parameter.numel() > 0)


def _sharing_memory(tensors: Iterable[Tensor]) -> set[Tensor]:
    """Those that overlap another, as after `decoder.weight.data = encoder.weight.data.T`."""
    spans: dict[int, list[tuple[int, int, Tensor]]] = {}  # In bytes, by storage.
    for each in tensors:
        if each.layout is torch.strided and compat.holds_own_data(each) and each.numel():
            last = sum((n - 1) * step for n, step in zip(each.shape, each.stride(), strict=True))
            start = int(each.storage_offset()) * each.itemsize
            span = start, start + (last + 1) * each.itemsize, each
            spans.setdefault(compat.storage_id(each), []).append(span)
    found = set()
    for neighbours in spans.values():
        for (start, end, one), (other_start, other_end, other) in combinations(neighbours, 2):
            if start < other_end and other_start < end:
                found |= {one, other}
    return found


def _is_called(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def lay_out(model: nn.Module, blocks: set[nn.Module]) -> Layout:
    """A parameter belongs to the innermost unit that is around every use of it."""
    around: dict[nn.Module, list[nn.Module]] = {}
    owners: dict[nn.Parameter, list[nn.Module]] = {}
    # Every replica keeps these. TorchScript holds its own in C++, where they cannot be exchanged.
    scripted = [each for each in model.modules() if isinstance(each, torch.jit.ScriptModule)]
    kept = _sharing_memory([*model.parameters(), *model.buffers()])
    kept.update(*(each.parameters() for each in scripted))

    def visit(module: nn.Module, units: list[nn.Module]) -> None:
        units = [*units, module] if module in blocks or module is model else units
        around.setdefault(module, units)
        for parameter in module.parameters(recurse=False):
            if _can_be_cut(parameter) and parameter not in kept:
                others = owners.get(parameter, units)
                owners[parameter] = list(takewhile(others.__contains__, units))
        for child in module.children():
            visit(child, units)

    visit(model, [])
    parameters: dict[nn.Module, list[nn.Parameter]] = {model: []}
    for parameter, units in owners.items():
        parameters.setdefault(units[-1], []).append(parameter)
    needs = {}
    for module, units in around.items():
        used = {owners[each][-1] for each in module.parameters() if each in owners}
        needs[module] = [unit for unit in units if unit in used or unit is module is model]
    return Layout({unit: parameters[unit] for unit in around if unit in parameters}, needs, around)
