"""Checking at each call what the loop rests on: that all replicas have one batch and one model.

Replicas exchange short fingerprints. Only if those differ do the values travel, since a difference
in rounding is no fault.
"""

from collections import deque
from collections.abc import Hashable, Iterator
from functools import partial, reduce
from itertools import chain, compress
from operator import attrgetter, itemgetter, ne, or_
from typing import Any, final

import torch
import xxhash
from torch import Tensor, nn

from shoal import compat
from shoal.compat.sharding import is_sharded
from shoal.groups.background import Completion
from shoal.groups.calls import named
from shoal.state.streams import GLOBAL
from shoal.step.comparing import Subject, is_comparable, is_due, require_close, sample_of
from shoal.step.gradients import GradientTable
from shoal.tensors.digests import digest, memory_of
from shoal.whole.context import Context

_CALL = named("calling a distributed model (to do so on one replica, use `with strategy.alone():`)")
_DIFFERENT_BATCHES = (
    "Replicas have different batches: {}. Under `distribute` every replica runs the same script on "
    "the whole batch. Seed before anything random, or call `shoal.get_strategy()` first; sort what "
    "comes from `glob`, `listdir` or a set; and use no `DistributedSampler` or "
    "`distribute_dataset`. To call the model on one replica only, use `with strategy.alone():`. "
    "If code under `if accelerator.is_main_process:` draws random numbers or reads a loader, call "
    "`accelerator.wait_for_everyone()` right after it. Call `set_seed(device_specific=True)` only "
    "after `distribute`."
)
_DIFFERENT_MODELS = (
    "Replicas' models have drifted apart: {}. Change parameters and buffers in the same way on "
    "every replica. Inside `strategy.alone()`, call `model.eval()` first, so that BatchNorm learns "
    "nothing."
)

# A message is a byte of news, and the fingerprints of the weights, the batch and the modes.
# In a script whose chief may have drawn by itself, that of torch's generator follows.
_weights, _batch, _modes, _stream = (itemgetter(slice(at, at + 8)) for at in (1, 9, 17, 25))
_IS_NEW, _WAS_ALONE, _IS_AHEAD = 1, 2, 4  # News. The first is of the model's form.
_OTHER_FORM, _OTHER_WEIGHTS, _OTHER_STREAM, _OTHER_MODES = 8, 16, 32, 64  # Of comparing messages.
_LASTING = ~(_IS_NEW | _IS_AHEAD)  # It matters if heard late.
_CALLS_AHEAD = 4
_MOST_FORMS = 4096

_WHOLE_BYTES = 2048  # Of a larger weight, each call reads only a few spots.
_SPOTS, _SPOT_BYTES = 4, 64
_ON_GPU_EACH_CALL = 8
# Edited tensors are read in full once in so many calls on average, and so often in a row. Otherwise
# a moving average, which is edited at every step, would be costly.
_CALLS_A_READING, _READINGS_IN_A_ROW = 64, 8

_shape, _nbytes = attrgetter("shape"), attrgetter("nbytes")


@final
class CallCheck:
    """One model's. On GPUs a replica that has no news goes ahead, and hears the others' later."""

    def __init__(
        self, model: nn.Module, table: GradientTable, context: Context, has_buffers: bool
    ) -> None:
        self.weights = _WeightWatch(model, context, has_buffers)
        self.calls = 0
        self.forms: dict[Hashable, bytes] = {}  # That roots have had, with a digest of the modes.
        self.generation = 0  # Plans of an earlier one are void.
        self.keeps_plans = False  # For this call, as the others have gone on and can join no trial.
        self._model = model
        self._table = table
        self._context = context
        self._group = context.replica.group
        self._samples = context.replica.step.samples
        self._unheard = deque[Completion]()

    def exchange(self, name: str, form: Hashable, leaves: list[Any]) -> bool:
        """Raise `MismatchError` unless all replicas make this call, with this batch and model.

        Returns whether `form` still holds. If not, all have just taken the chief's modes.
        """
        context, samples = self._context, self._samples
        samples.turn = self.calls = self.calls + 1
        is_thorough = is_due(self.calls)
        compared, fingerprint = [], self._table.number
        for leaf in leaves:
            is_plain = type(leaf) is Tensor and leaf.layout is torch.strided and not leaf.is_nested
            if is_plain and (leaf.is_cpu or is_thorough):  # To read a GPU's is to wait for it.
                compared.append(leaf)
                sample = sample_of(leaf, self.calls).cpu()
                fingerprint = xxhash.xxh3_64_intdigest(memory_of(sample), fingerprint)
            elif leaf is not None:
                samples.add_among((_DIFFERENT_BATCHES, f"an argument of {name}"), [leaf])
        batch = hash((fingerprint, *map(_shape, compared))).to_bytes(8, signed=True)
        weights = self.weights.fingerprint(self._table.has_optimizer and torch.is_grad_enabled())
        samples.seal()

        news = _IS_NEW * (form not in self.forms) | _WAS_ALONE * context.was_alone
        if len(self._unheard) == _CALLS_AHEAD:
            news |= self._unheard.popleft().wait() & _LASTING
        is_ahead = self._group.on_nccl and not (news or compared or is_thorough)
        modes = self.forms.get(form) or xxhash.xxh3_64_digest(self._modes())
        message = b"%c%b%b%b" % (news | _IS_AHEAD * is_ahead, weights, batch, modes)
        if context.has_guards:
            message += xxhash.xxh3_64_digest(GLOBAL["torch"].get())
        if is_ahead:
            self._unheard.append(self._group.post(partial(self._compare, name, message, [])))
            self.keeps_plans = False
            return True
        is_new, news = news & _IS_NEW, self._compare(name, message, compared)
        self.keeps_plans = bool(news & _IS_AHEAD and is_new)
        if news & _IS_AHEAD:  # Then what some have to tell must wait until all have heard it.
            self._unheard.append(Completion.of(news))
            return True

        while self._unheard:
            news |= self._unheard.pop().wait() & _LASTING
        if news & _OTHER_FORM:  # It has changed on some replicas only. All must try it again.
            self.generation += 1
        if news & _OTHER_FORM or len(self.forms) > _MOST_FORMS:
            self.forms.clear()
        self.forms[form] = modes
        if news & _OTHER_MODES:  # The chief has called `eval()` under a guard, and left it so.
            chiefs = self._group.all_gather_bytes(_CALL, self._modes())[0]
            for module, is_training in zip(self._model.modules(), chiefs, strict=True):
                module.training = bool(is_training)
            self.forms.clear()
        if news & _OTHER_STREAM:  # The batch was the same all the same, but dropout would not be.
            context.take_chiefs_streams(_CALL)
        context.replica.step.tracker.share_new_parameters()
        if is_thorough or news & (_WAS_ALONE | _OTHER_WEIGHTS):
            context.was_alone = False
            self.weights.require_same(in_full=bool(news & _OTHER_WEIGHTS))
        return not news & _OTHER_MODES

    def _modes(self) -> bytes:
        return bytes(module.training for module in self._model.modules())

    def _compare(self, name: str, message: bytes, compared: list[Tensor]) -> int:
        """Returns the news of all replicas together."""
        messages, news = self._samples.exchange(_CALL, message), message[0]
        if messages.count(message) < len(messages):
            if len({*map(_batch, messages)}) > 1:
                given = {
                    (_DIFFERENT_BATCHES, f"tensor {index} given to {name}"): tensor
                    for index, tensor in enumerate(compared)
                }
                require_close(self._group, given, partial(sample_of, turn=self.calls))
            news = reduce(or_, [each[0] for each in messages])
            news |= _OTHER_FORM * (len({each[0] & _IS_NEW for each in messages}) > 1)
            news |= _OTHER_WEIGHTS * (len({*map(_weights, messages)}) > 1)
            news |= _OTHER_MODES * (len({*map(_modes, messages)}) > 1)
            news |= _OTHER_STREAM * (len({*map(_stream, messages)} - {b""}) > 1)
        return news


@final
class _WeightWatch:
    """Fingerprints weights and buffers. Torch counts edits, and an edited tensor is read in full.

    It does not count those through `.data`. So each call also reads a few spots of every tensor on
    the CPU, and samples of some on the GPU, which take turns.
    """

    def __init__(self, model: nn.Module, context: Context, has_buffers: bool) -> None:
        self.is_stale = True  # Tensors may have been added or replaced.
        self._model = model
        self._replica = context.replica
        self._has_buffers = has_buffers
        self._rounded: set[Subject] = set()  # They differ by rounding, so digests say nothing.
        self._calls = 0
        self._paid_until = 0  # The call by which the readings so far will have been afforded.
        self._tensors: list[Tensor] = []  # On the CPU: first those that are not trained.
        self._versions: list[int] = []

    def fingerprint(self, is_training: bool) -> bytes:
        """In training, the step itself looks for edits to the weights that it updates."""
        if self.is_stale or self._memory != self._where():
            self._look()
        self._calls += 1
        on_gpu = self._on_gpu
        for turn in range(min(_ON_GPU_EACH_CALL, len(on_gpu))):
            subject, tensor = on_gpu[(self._calls * _ON_GPU_EACH_CALL + turn) % len(on_gpu)]
            self._replica.step.samples.add(subject, tensor.detach())
        watched, seed = self._untrained if is_training else self._tensors, 0
        if (versions := [*map(compat.version, watched)]) != self._versions[: len(watched)]:
            seed = self._read([*compress(watched, map(ne, versions, self._versions))])
            self._versions[: len(watched)] = versions
        return xxhash.xxh3_64_digest(b"".join(self._spots), seed)

    def require_same(self, in_full: bool) -> None:
        """Raise `MismatchError` unless all agree to rounding. Every replica calls this."""
        read = Tensor.detach if in_full else sample_of
        rounded = require_close(self._replica.group, self._state(), read)
        if in_full:
            self._rounded.update(rounded)
            self.is_stale = True

    def _state(self) -> dict[Subject, Tensor]:
        model = self._model
        tensors = [*model.named_parameters(), *(model.named_buffers() if self._has_buffers else ())]
        return {
            (_DIFFERENT_MODELS, f"`{name}`"): tensor
            for name, tensor in tensors
            if tensor.layout is torch.strided and not (tensor.is_meta or is_sharded(tensor))
        }

    def _look(self) -> None:
        state = {
            subject: tensor
            for subject, tensor in self._state().items()
            if subject not in self._rounded and is_comparable(tensor)
            if not tensor.is_inference() and tensor.untyped_storage().nbytes()
        }
        known = dict(zip(map(id, self._tensors), self._versions, strict=True))
        tensors = sorted((t for t in state.values() if t.is_cpu), key=attrgetter("requires_grad"))
        self._versions = [known.get(id(tensor), -1) for tensor in tensors]
        self._tensors, self._untrained = tensors, [t for t in tensors if not t.requires_grad]
        self._on_gpu = [(subject, tensor) for subject, tensor in state.items() if tensor.is_cuda]
        self._buffers = compat.tracing.buffer_slots(self._model) if self._has_buffers else []
        # The spots are bare addresses, which hold only while `_memory` does.
        self._spots = [spot for tensor in tensors for spot in _spots_of(tensor)]
        self._memory, self.is_stale = self._where(), False

    def _where(self) -> list[int]:
        """A buffer that is assigned to is another tensor."""
        tensors, buffers = self._tensors, chain.from_iterable(self._buffers)
        return [*map(Tensor.data_ptr, tensors), *map(_nbytes, tensors), *map(id, buffers)]

    def _read(self, edited: list[Tensor]) -> int:
        """A digest of those that have more than their spots, if it can be afforded."""
        edited = [tensor for tensor in edited if tensor.nbytes > _WHOLE_BYTES]
        paid_until = max(self._paid_until, self._calls) + _CALLS_A_READING
        if not edited or paid_until - self._calls > _CALLS_A_READING * _READINGS_IN_A_ROW:
            return 0
        self._paid_until = paid_until
        return digest(edited)


def _spots_of(tensor: Tensor) -> Iterator[memoryview]:
    if tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last):
        memory = memory_of(tensor)
        if len(memory) <= _WHOLE_BYTES:
            yield memory
            return
        for spot in range(_SPOTS):
            start = (len(memory) - _SPOT_BYTES) * spot // (_SPOTS - 1)
            yield memory[start : start + _SPOT_BYTES]
