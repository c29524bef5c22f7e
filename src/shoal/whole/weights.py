"""Noticing at each call that replicas' weights or buffers have come apart."""

from collections.abc import Iterator
from itertools import chain, compress
from operator import attrgetter, ne
from typing import final

import torch
import xxhash
from torch import Tensor, nn

from shoal import compat
from shoal.base.errors import MismatchError
from shoal.compat.sharding import is_sharded
from shoal.groups.group import Group
from shoal.groups.messages import all_gather_json
from shoal.step.comparing import COMPARING, is_comparable, who_differs
from shoal.step.samples import Samples
from shoal.tensors.digests import digest, digest_each, memory_of
from shoal.whole import agreement

_WHOLE_BYTES = 2048
_SPOTS, _SPOT_BYTES = 4, 64
_ON_GPU_EACH_CALL = 8
_PIECE = 1 << 22  # Elements that travel at a time, to see how far tensors differ.
# Edited tensors are read in full once in so many calls on average, and so often in a row. Otherwise
# a moving average, which is edited at every step, would be costly.
_CALLS_A_READING, _READINGS_IN_A_ROW = 64, 8

_nbytes = attrgetter("nbytes")


@final
class WeightWatch:
    """Torch counts edits, and an edited tensor is read in full.

    It does not count those through `.data`. So each call also reads a few spots of every tensor on
    the CPU, and samples of some on the GPU, which take turns.
    """

    def __init__(self, model: nn.Module, group: Group, samples: Samples, buffers: bool) -> None:
        self.is_stale = True  # Tensors may have been added or replaced.
        self._model = model
        self._group = group
        self._samples = samples
        self._has_buffers = buffers
        self._rounded: set[str] = set()  # These differ by rounding, so digests say nothing of them.
        self._credit = _CALLS_A_READING * _READINGS_IN_A_ROW
        self._calls = self._credited = 0
        self._tensors: list[Tensor] = []  # On the CPU: first those that are not trained.
        self._versions: list[int] = []

    def fingerprint(self, is_training: bool) -> bytes:
        """In training, the step itself looks for edits to the weights that it updates."""
        if self.is_stale or self._memory != self._where():
            self._look()
        self._calls += 1
        if self._on_gpu:
            self._sample_some()
        watched, seed = self._untrained if is_training else self._tensors, 0
        if (
            watched
            and (versions := [*map(compat.version, watched)]) != self._versions[: len(watched)]
        ):
            seed = self._read([*compress(watched, map(ne, versions, self._versions))])
            self._versions[: len(watched)] = versions
        return xxhash.xxh3_64_digest(b"".join(self._spots), seed)

    def require_same(self, in_full: bool) -> None:
        """Raise `MismatchError` unless all agree to rounding. Every replica calls this."""
        group, state = self._group, self._state()
        agreement.require_same(group, state, agreement.DIFFERENT_MODELS)
        if not in_full:
            return
        self.is_stale = True
        everyone = all_gather_json(group, COMPARING, digest_each([*state.values()]))
        for (name, tensor), *digests in zip(state.items(), *everyone, strict=True):
            if len(set(digests)) > 1:
                for piece in tensor.detach().reshape(-1).split(_PIECE):
                    if who := who_differs(group, piece):
                        finding = f"{name} differs between {who}"
                        raise MismatchError(agreement.DIFFERENT_MODELS.format(finding))
                self._rounded.add(name)

    def _state(self) -> dict[str, Tensor]:
        model = self._model
        tensors = [*model.named_parameters(), *(model.named_buffers() if self._has_buffers else ())]
        return {
            f"`{name}`": tensor
            for name, tensor in tensors
            if tensor.layout is torch.strided and not (tensor.is_meta or is_sharded(tensor))
        }

    def _look(self) -> None:
        state = {
            name: tensor
            for name, tensor in self._state().items()
            if name not in self._rounded and is_comparable(tensor)
            if not tensor.is_inference() and tensor.untyped_storage().nbytes()
        }
        known = dict(zip(map(id, self._tensors), self._versions, strict=True))
        tensors = [each for each in state.values() if each.is_cpu]
        tensors.sort(key=attrgetter("requires_grad"))
        self._versions = [known.get(id(tensor), -1) for tensor in tensors]
        self._tensors, self._untrained = tensors, [t for t in tensors if not t.requires_grad]
        self._on_gpu = [name for name, tensor in state.items() if tensor.is_cuda]
        self._by_name = state
        # The spots are bare addresses, which hold only while `_memory` does.
        self._buffers = compat.tracing.buffer_slots(self._model) if self._has_buffers else []
        self._memory = self._where()
        self._spots = [spot for tensor in tensors for spot in _spots_of(tensor)]
        self.is_stale = False

    def _where(self) -> list[int]:
        """A buffer that is assigned to is another tensor."""
        tensors, buffers = self._tensors, chain.from_iterable(self._buffers)
        return [*map(Tensor.data_ptr, tensors), *map(_nbytes, tensors), *map(id, buffers)]

    def _read(self, edited: list[Tensor]) -> int:
        """A digest of those that have more than their spots, if it can be afforded."""
        most = _CALLS_A_READING * _READINGS_IN_A_ROW
        self._credit = min(self._credit + self._calls - self._credited, most)
        self._credited = self._calls
        edited = [tensor for tensor in edited if tensor.nbytes > _WHOLE_BYTES]
        if not edited or self._credit < _CALLS_A_READING:
            return 0
        self._credit -= _CALLS_A_READING
        return digest(edited)

    def _sample_some(self) -> None:
        names = self._on_gpu
        for turn in range(min(_ON_GPU_EACH_CALL, len(names))):
            name = names[(self._calls * _ON_GPU_EACH_CALL + turn) % len(names)]
            self._samples.add((agreement.DIFFERENT_MODELS, name), self._by_name[name].detach())


def _spots_of(tensor: Tensor) -> Iterator[memoryview]:
    if tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last):
        memory = memory_of(tensor)
        if len(memory) <= _WHOLE_BYTES:
            yield memory
            return
        for spot in range(_SPOTS):
            start = (len(memory) - _SPOT_BYTES) * spot // (_SPOTS - 1)
            yield memory[start : start + _SPOT_BYTES]
