"""Noting, cheaply enough to do it after every step, what the next step is about to change.

What is small is copied. What is large is only *watched*: the note refers to the live tensor, and
can tell later whether that has changed. *Weights*, which here include an optimizer's state, change
as a rule only when an optimizer steps, so unless all can be copied cheaply, small ones are watched.

A write through `.data` or NumPy leaves no trace in torch, so the note keeps a digest of all that it
watches. Weights that a host's replicas share need none: the system knows which of their pages this
process has written to.
"""

import copy
import json
import math
from collections import OrderedDict
from collections.abc import Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple, final

import safetensors.torch
import torch
import xxhash
from torch import Tensor, nn

from shoal import compat
from shoal.checkpoint.entries import Entry
from shoal.checkpoint.format.records import Record
from shoal.groups.group import join_payloads, split_payloads
from shoal.step.host.memory import Allocation
from shoal.step.prepared import PreparedModel
from shoal.tensors.digests import digest, digest_each, feed_memory

_LARGEST_COPY_BYTES = 1 << 20
_IMMUTABLE = frozenset({type(None), bool, int, float, str})


class Fingerprint(NamedTuple):
    """Replicas compare these to learn whether one's state could stand in for another's."""

    small: int  # Of what can be sent to the others.
    large: int  # Of what cannot. Weights that are trained in step are the same anyway.


@final
class Note:
    """One entry's states, for this process's replicas, as they were when this was made."""

    def __init__(self, entry: Entry, copies_weights: bool) -> None:
        self.entry = entry
        self.weight_bytes = self.weight_count = self.small_bytes = 0
        self._form = entry.form()
        self._parameters: list[Tensor] = []  # Or their copies.
        self._large: set[int] = set()  # The addresses of what is watched, or is a weight's copy.
        self._watched: list[Tensor] = []
        self._compared: list[Tensor] = []  # Those that `Fingerprint.large` is of.
        self._trained: list[Tensor] = []  # The rest of what is watched, unless it has a home.
        self._homes: list[Allocation] = []
        self._packed = b""
        if frozen := entry.freeze(copies_weights):
            for tensor in frozen.weights:
                self._watch_trained(tensor)
            self.weight_bytes = sum(map(attrgetter("nbytes"), frozen.weights))
            self.weight_count = len(frozen.weights)
            self._get_states, self.small_bytes = frozen.states, frozen.nbytes
            self._packed, small = frozen.packed, frozen.fingerprint
        else:
            small = self._copy_states(copies_weights)
        self._marks, self._digests = self._mark(), self._digest()
        self.fingerprint = Fingerprint(small, self._digests[0])

    @cached_property
    def states(self) -> list[Any]:
        return self._get_states()

    @property
    def is_all_copied(self) -> bool:
        return not self._watched

    def is_intact(self) -> bool:
        """Whether what it watches surely has the same bits, unless an optimizer has stepped."""
        regions = {home.region for home in self._homes}
        if any(len(region.edited_pages()) for region in regions):
            return False
        now = self.entry.form(), self._mark(), self._digest()
        return now == (self._form, self._marks, self._digests)

    def has_diverged(self) -> bool:
        """Whether a parameter holds NaN or infinity. Minus infinity may be a mask."""
        real = (each for each in self._parameters if each.is_floating_point() and each.numel())
        return not all(each.detach().max() < math.inf for each in real)

    def encode(self) -> bytes:
        """Its small parts."""
        if self._packed:
            return self._packed
        record = Record.of({"": self.states})
        tensors = {
            key: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
            for key, tensor in record.tensors.items()
            if tensor.data_ptr() not in self._large
        }
        outlines = json.dumps(record.outlines).encode()
        return join_payloads([outlines, safetensors.torch.save(tensors)])

    def states_of_peer(self, encoded: bytes) -> list[Any]:
        """Another process's: its small parts, around this one's large ones."""
        if self._packed:
            return self.entry.unpack(encoded)
        outlines, tensors = split_payloads(encoded)
        theirs = Record(json.loads(outlines), safetensors.torch.load(tensors))
        return list(theirs.over(Record.of({"": self.states})).state(""))

    def _copy_states(self, copies_weights: bool) -> int:
        """Returns a digest of what is small."""
        entry = self.entry
        self._copies_weights = copies_weights
        self._is_optimizer = entry.kind == "optimizer"
        self._is_in_step = entry.kind == "model" and PreparedModel.of(entry.thing) is not None
        self._leaves: list[object] = []
        self._hash = xxhash.xxh3_64()
        self._get_states = self._copy(entry.states_to_note()).copy
        if self._is_optimizer:  # Each step has compared its hyperparameters.
            return 0
        self._hash.update(repr(self._leaves).encode())
        return self._hash.intdigest()

    def _copy(self, value: Any) -> Any:
        kind = type(value)
        if kind in _IMMUTABLE:
            self._leaves.append(value)
            return value
        if kind is dict or kind is OrderedDict:
            self._leaves += value
            return kind([(key, self._copy(item)) for key, item in value.items()])
        if kind is list or kind is tuple:
            self._leaves.append(len(value))
            return kind(map(self._copy, value))
        if kind is bytes:
            self.small_bytes += len(value)
            self._hash.update(value)
            return value
        if isinstance(value, Tensor):
            return self._keep(value)
        record = Record.of({"": value})  # An array, a set or the like.
        self._leaves.append(record.digests())
        self.small_bytes += sum(tensor.nbytes for tensor in record.tensors.values())
        return copy.deepcopy(record.state(""))

    def _keep(self, tensor: Tensor) -> Tensor:
        is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
        is_parameter = type(tensor) is nn.Parameter
        is_weight = is_parameter or self._is_optimizer
        if is_plain and (is_weight or tensor.nbytes > _LARGEST_COPY_BYTES):
            self.weight_bytes += tensor.nbytes if is_weight else 0
            self.weight_count += is_weight
            is_trained = self._is_optimizer or (self._is_in_step and tensor.requires_grad)
            if is_weight and self._copies_weights:
                tensor = tensor.detach().clone()
            elif is_trained:
                self._watch_trained(tensor)
            else:
                self._watched.append(tensor)
            if not is_trained:
                self._compared.append(tensor)
            self._large.add(tensor.data_ptr())
            if is_parameter:
                self._parameters.append(tensor)
            return tensor
        tensor = tensor.detach().clone()
        if is_plain and tensor.is_cpu and tensor.is_contiguous():
            feed_memory(self._hash, tensor)
            self.small_bytes += tensor.nbytes
        else:
            self._leaves.append(digest(tensor))
        return tensor

    def _watch_trained(self, tensor: Tensor) -> None:
        self._watched.append(tensor)
        if home := Allocation.of(tensor):
            self._homes.append(home)
        else:
            self._trained.append(tensor)

    def _mark(self) -> list[int]:
        return [*map(Tensor.data_ptr, self._watched), *map(compat.version, self._watched)]

    def _digest(self) -> tuple[int, int]:
        return _digest_memory(self._compared), _digest_memory(self._trained)


def _digest_memory(tensors: Sequence[Tensor]) -> int:
    """Each is read as it lies, which as a rule needs no copy."""
    if not tensors:
        return 0
    state, others = xxhash.xxh3_64(), list[Tensor | None]()
    for tensor in tensors:
        if not tensor.is_contiguous():
            axes = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
            tensor = tensor.detach().permute(axes).contiguous()
        if tensor.is_cpu:
            feed_memory(state, tensor)
        else:
            others.append(tensor)
    if others:
        state.update(repr(digest_each(others)).encode())
    return state.intdigest()
