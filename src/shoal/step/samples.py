"""Values that must be the same on every replica, whose digests ride on exchanges made anyway.

Only if the digests differ do the values travel, since a difference in rounding is no fault. Nobody
waits for a GPU: its samples are compared at the first exchange by which all replicas have them.
"""

import io
import json
import struct
from collections import deque
from collections.abc import Iterable
from functools import partial
from operator import itemgetter
from typing import Any, final

import torch
import xxhash
from torch import Tensor, nn

from shoal import compat
from shoal.groups.calls import Call
from shoal.groups.group import Group
from shoal.step.comparing import COMPARING, Subject, is_comparable, require_close, sample_of
from shoal.tensors.digests import bytes_of, memory_of
from shoal.tensors.host_copy import HostCopy

# Its values are bytes, or a `_Digest`, or are still in a GPU's tensor.
_Sample = tuple[Subject, torch.dtype, Any]
# Samples that count only once a result is used. Each list, under its `id`, is emptied then.
Held = dict[int, list[_Sample]]

DIFFERENT_LOSSES = (
    "Replicas computed different losses from the same outputs: {}. Their targets, rewards or "
    "something else in the loss differ. Seed before anything random, sort what comes from `glob`, "
    "`listdir` or a set, and do not let the loss depend on `replica_id`. If a value cannot be made "
    "the same, such as a judge's score, take the chief's: `value = strategy.broadcast(value)`. "
    "Leave out any `all_gather` of outputs, as they are the whole batch's already. After drawing "
    "under `if accelerator.is_main_process:`, call `accelerator.wait_for_everyone()`."
)

_MOST_SAMPLES = 4096  # Between two exchanges.
_MOST_COPIED_BYTES = 128 << 10  # A larger copy would cost far more than its digest.
_DIGEST_BYTES = 8
_NO_DIGEST = bytes(_DIGEST_BYTES)
_digest = xxhash.xxh3_64_digest
_pack_number = struct.Struct("d").pack
_values = itemgetter(2)


class _Digest(bytes):
    """Stands for many values, which are read again only if replicas' digests differ."""

    tensor: Tensor


def samples_for(group: Group) -> "Samples":
    return _LateSamples(group) if group.on_nccl else Samples(group)


class Samples:
    """One replica's. Every replica adds the same subjects, in the same order."""

    def __init__(self, group: Group) -> None:
        self.added: list[_Sample] = []  # And not yet sent.
        # Until a backward enters a module that ran on this replica's rows, its gradients are the
        # whole batch's. If no module did, as with a batch of one row, only they show the loss.
        self.wants_gradient = True
        self.turn = 0  # For `sample_of`. It counts the latest model's calls.
        self.held: Held = {}  # For the operator on split tensors that is now running.
        self._group = group

    def add(self, subject: Subject, tensor: Tensor) -> None:
        """Note a plain, dense tensor."""
        if len(self.added) < _MOST_SAMPLES:
            self.added.append((subject, tensor.dtype, self._take(tensor)))

    def add_among(self, subject: Subject, values: Iterable[Any]) -> None:
        """Note the numbers and the plain tensors, other than weights and their views."""
        self.added += self.take_among(subject, values)
        del self.added[_MOST_SAMPLES:]

    def release(self, held: Held) -> None:
        """Note those that have not been noted yet. Every replica calls this."""
        for samples in held.values():
            self.added += samples
            samples.clear()
        del self.added[_MOST_SAMPLES:]
        held.clear()

    def _take(self, tensor: Tensor) -> Any:
        sample = sample_of(tensor, self.turn)
        sample = sample if sample.is_cpu else sample.cpu()
        if len(memory := memory_of(sample)) <= _MOST_COPIED_BYTES:
            return memory.tobytes()
        digest = _Digest(_digest(memory))
        digest.tensor = sample.detach()
        return digest

    def take_among(self, subject: Subject, values: Iterable[Any]) -> list[_Sample]:
        """What `add_among` would note, for a caller that holds it until `release`."""
        samples: list[_Sample] = []
        for value in values:
            if type(value) in (float, int):
                samples.append((subject, torch.float64, _pack_number(value)))
            elif isinstance(value, Tensor) and compat.holds_own_data(value):
                with compat.without_subclasses():
                    if isinstance(compat.base_of(value), nn.Parameter):
                        continue
                    plain = value.detach()
                if is_comparable(plain) and plain.layout is torch.strided:
                    samples.append((subject, plain.dtype, self._take(plain)))
        return samples

    def seal(self) -> None:
        """Mark what the next `exchange` is to send, if that may run later, on another thread."""

    def exchange(self, call: Call, payload: bytes) -> list[bytes]:
        """`all_gather_bytes`, which also raises `MismatchError` if samples differ."""
        samples, mine = self.added, _NO_DIGEST + payload
        if samples:
            self.added, mine = [], _digest(b"".join(map(_values, samples))) + payload
        everyone = self._group.all_gather_bytes(call, mine)
        if everyone.count(mine) == len(everyone):
            return [payload] * len(everyone)
        digests = {theirs[:_DIGEST_BYTES] for theirs in everyone}
        if _NO_DIGEST in digests:  # Someone has not come so far.
            self.added = samples
        elif len(digests) > 1:
            require_close(self._group, _as_tensors(samples))
        return [theirs[_DIGEST_BYTES:] for theirs in everyone]

    def compare(self, call: Call) -> None:
        """An exchange for the samples alone, where no other is sure to follow."""
        self.seal()
        self._group.post(partial(self.exchange, call, b""))

    def catch_up(self) -> None:
        """Post a check of all that GPUs have yet to deliver. Every replica calls this."""


@final
class _LateSamples(Samples):
    """On GPUs. Samples wait in numbered sets until every replica has its copy on the host."""

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self._sealed = deque[tuple[int, list[_Sample], HostCopy | None]]()
        self._sets = 0

    def _take(self, tensor: Tensor) -> Any:
        return bytes_of(sample_of(tensor, self.turn)) if tensor.is_cuda else super()._take(tensor)

    def seal(self) -> None:
        if self.added:
            copy = None
            if on_device := [each for each in map(_values, self.added) if isinstance(each, Tensor)]:
                copy = HostCopy(torch.cat([each.to(on_device[0].device) for each in on_device]))
                self.added = [
                    (subject, dtype, values if isinstance(values, bytes) else len(values))
                    for subject, dtype, values in self.added
                ]
            self._sealed.append((self._sets, self.added, copy))
            self.added, self._sets = [], self._sets + 1

    def exchange(self, call: Call, payload: bytes) -> list[bytes]:
        group, sealed = self._group, self._sealed
        ready = {}
        # Checks that were posted earlier may yet compare some of these, and remove them.
        for number, samples, copy in sealed.copy():
            if copy is not None and not copy.is_ready():
                break
            ready[number] = samples if copy is None else _filled(samples, copy.tensor)
        digests = {n: _digest(b"".join(map(_values, each))).hex() for n, each in ready.items()}
        everyone = group.all_gather_bytes(call, b"%b\n%b" % (json.dumps(digests).encode(), payload))
        offers, payloads = zip(*(theirs.split(b"\n", 1) for theirs in everyone), strict=True)
        by_number = [*map(json.loads, set(offers))]
        while sealed and (number := sealed[0][0]) in ready:
            found = {theirs.get(str(number)) for theirs in by_number}
            if None in found:
                break
            sealed.popleft()
            if len(found) > 1:
                require_close(group, _as_tensors(ready[number]))
        return [*payloads]

    def catch_up(self) -> None:
        if self._sets:
            copies = [copy for _, _, copy in self._sealed.copy() if copy is not None]
            self._group.post(partial(self.exchange, COMPARING, b""), copies)


def _filled(samples: list[_Sample], copied: Tensor) -> list[_Sample]:
    """Put in place of each length that many of the bytes that have come from the GPU."""
    read = io.BytesIO(memory_of(copied)).read
    return [(*each[:2], read(each[2])) if isinstance(each[2], int) else each for each in samples]


def _as_tensors(samples: list[_Sample]) -> dict[tuple[Any, ...], Tensor]:
    """By their subjects, and their places in the list."""
    return {(*each[0], index): _as_tensor(*each[1:]) for index, each in enumerate(samples)}


def _as_tensor(dtype: torch.dtype, values: bytes) -> Tensor:
    if isinstance(values, _Digest):
        return values.tensor.flatten()
    if not values:
        return torch.empty(0, device="cpu")
    return torch.frombuffer(bytearray(values), dtype=dtype)
