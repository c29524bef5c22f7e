"""Noting, cheaply enough to do it after every step, what the next step is about to change.

What is small is copied. What is large is only *watched*: the note refers to the live tensor, and
can tell later whether that has changed. *Weights*, which here include an optimizer's state, change
only when an optimizer steps, so unless all can be copied cheaply, even small ones are watched.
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

from shoal.base import compat
from shoal.base.digests import digest, feed_memory, memory_of
from shoal.checkpoint.entries import Entry
from shoal.checkpoint.files import Record
from shoal.groups.group import join_payloads, split_payloads

_LARGEST_COPY_BYTES = 1 << 20
_SAMPLES = 16  # Of a watched tensor. Each is a miss of the cache.
_IMMUTABLE = frozenset({type(None), bool, int, float, str})


class Fingerprint(NamedTuple):
    """Replicas compare these to learn whether one's state could stand in for another's."""

    small: int  # Of what can be sent to the others.
    large: int  # Of weights and watched tensors, which cannot.


@final
class Note:
    """One entry's states, for this process's replicas, as they were when this was made.

    Its fingerprint has only samples of what is large, unless it `is_thorough`.
    """

    def __init__(self, entry: Entry, copies_weights: bool, is_thorough: bool) -> None:
        self.entry = entry
        self.weight_bytes = self.weight_count = 0
        self._form = entry.form()
        self._parameters: list[Tensor] = []  # Or their copies.
        self._watched: list[tuple[Tensor, tuple[Any, ...]]] = []
        self._large: set[int] = set()  # The addresses of what is watched, or is a weight's copy.
        self._frozen_weights: Sequence[Tensor] = ()
        self._versions: list[int] = []
        if frozen := entry.freeze(copies_weights):
            self._frozen_weights = weights = frozen.weights
            self._versions = [*map(compat.version, weights)]
            self.weight_bytes = sum(map(attrgetter("nbytes"), weights))
            self.weight_count = len(weights)
            self._get_states, self.small_bytes = frozen.states, frozen.nbytes
            self.fingerprint = Fingerprint(frozen.fingerprint, 0)
            return
        self.small_bytes = 0
        self._copies_weights = copies_weights
        self._is_thorough = is_thorough and entry.kind != "optimizer"
        self._is_optimizer = entry.kind == "optimizer"
        self._leaves: list[object] = []
        self._samples: list[bytes] = []
        self._hash = xxhash.xxh3_64()
        self._get_states = self._copy(entry.states_to_note()).copy
        if self._is_optimizer:  # Each step has compared its hyperparameters.
            self.fingerprint = Fingerprint(0, 0)
        else:
            self._hash.update(repr(self._leaves).encode())
            large = xxhash.xxh3_64_intdigest(b"".join(self._samples))
            self.fingerprint = Fingerprint(self._hash.intdigest(), large)

    @cached_property
    def states(self) -> list[Any]:
        return self._get_states()

    @property
    def is_all_copied(self) -> bool:
        return not (self._watched or self._frozen_weights)

    def has_changed(self) -> bool:
        return (
            self._form != self.entry.form()
            or self._versions != [*map(compat.version, self._frozen_weights)]
            or any(self._mark(tensor) != mark for tensor, mark in self._watched)
        )

    def has_diverged(self) -> bool:
        """Whether a parameter holds NaN or infinity. Minus infinity may be a mask."""
        real = (each for each in self._parameters if each.is_floating_point() and each.numel())
        return not all(each.detach().max() < math.inf for each in real)

    def encode(self) -> bytes:
        """Its small parts."""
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
        outlines, tensors = split_payloads(encoded)
        theirs = Record(json.loads(outlines), safetensors.torch.load(tensors))
        return list(theirs.over(Record.of({"": self.states})).state(""))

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
            mark = self._mark(tensor)
            self._samples.append(b"%d" % digest(tensor) if self._is_thorough else mark[-1])
            if is_weight and self._copies_weights:
                tensor = tensor.detach().clone()
            else:
                self._watched.append((tensor, mark))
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

    def _mark(self, tensor: Tensor) -> tuple[Any, ...]:
        """An edit through `.data` leaves the version as it was, so some values are read too."""
        sample = b"" if self._is_optimizer else _sample(tensor)
        return tensor.data_ptr(), compat.version(tensor), sample


def _sample(tensor: Tensor) -> bytes:
    """Some of its memory, from end to end. The order of its elements there does not matter."""
    if not (tensor.is_cpu and tensor.is_contiguous()):
        tensor = tensor.detach().contiguous() if 0 in tensor.stride() else tensor.detach()
        count = min(_SAMPLES, tensor.numel())
        tensor = tensor.as_strided([count], [tensor.numel() // max(count, 1)]).cpu().contiguous()
    memory = memory_of(tensor)
    if len(memory) % 4 or len(memory) <= 4 * _SAMPLES:
        return memory[:: len(memory) // (4 * _SAMPLES) | 1].tobytes()
    return memory.cast("I")[:: len(memory) // (4 * _SAMPLES) | 1].tobytes()
