"""Watching a trial's calls of torch from Python, for what never reaches the dispatcher."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shoal import compat
from shoal.base.nests import tensors_in
from shoal.state.sandbox import is_sandboxed
from shoal.state.tripwire import Tripped
from shoal.whole.trial import lengths
from shoal.whole.trial.foreign import is_foreign
from shoal.whole.trial.recorder import Mark, Recorder
from shoal.whole.trial.refusals import NotRowWise, refuse

_TENSOR: Any = Tensor
_TO_PYTHON = {
    *(Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__),
    *(Tensor.__repr__, Tensor.__format__),
}
_READING = {
    *(Tensor.item, Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.__index__),
    *(Tensor.equal, torch.equal, Tensor.allclose, torch.allclose, Tensor.__contains__),
    *(Tensor.is_nonzero, torch.is_nonzero, *_TO_PYTHON),
}
_ON_GRADIENTS = {
    *(Tensor.register_hook, Tensor.register_post_accumulate_grad_hook, Tensor.retain_grad),
    *(_TENSOR.grad.__get__, _TENSOR.grad.__set__, _TENSOR.grad_fn.__get__),
    *(Tensor.backward, torch.autograd.backward, torch.autograd.grad),
}
_NO_LENGTHS = {*_READING, Tensor.data_ptr, Tensor.dim, _TENSOR.ndim.__get__}
_FROM_NUMBERS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
# To these a number can only be a length, a position or a term.
_COUNTING = {
    *(torch.arange, torch.zeros, torch.ones, torch.full, torch.tril, torch.triu, F.pad),
    *(Tensor.add, Tensor.sub, Tensor.expand, Tensor.tril, Tensor.triu, Tensor.__getitem__),
}
_TAKING_APART = {Tensor.unbind, torch.unbind, Tensor.split, torch.split}
_SQUEEZING = {Tensor.squeeze, torch.squeeze}
_RECURRENT = {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}


def length(value: Any) -> Any:
    """Stands for `len` in a trial. The built-in would make a plain number of a followed one."""
    return value.shape[0] if isinstance(value, Tensor) and value.ndim else len(value)


class Methods(TorchFunctionMode):
    """`is_ours(layer)` says whether Shoal gives a BatchNorm the whole batch's statistics."""

    def __init__(
        self, recorder: Recorder, read: lengths.Lengths, is_ours: Callable[[Any], bool]
    ) -> None:
        super().__init__()
        self.has_custom_function = False
        self.has_batch_norm = False
        self.functions: set[str] = set()  # The names of those that it has called.
        self.used: set[int] = set()  # The `id`s of the tensors that it has given to them.
        self._recorder = recorder
        self._lengths = read
        self._is_ours = is_ours

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder, caller = self._recorder, _caller(func)
        is_copied = is_sandboxed(caller) or caller.f_code is length.__code__
        if is_foreign(caller):
            raise Tripped(caller.f_code.co_qualname)  # Such as a memoised function.
        self.functions.add(getattr(func, "__name__", ""))
        is_in_function = compat.tracing.is_in_autograd_function()
        self.has_custom_function |= is_in_function
        convert = lengths.plain if func in _COUNTING else lengths.pinning_counts
        convert = lengths.pinned if func in _FROM_NUMBERS else convert
        args, kwargs = convert(args), convert(kwargs or {})
        self.used.update(map(id, tensors_in((args, kwargs))))

        if is_copied:  # Torch's own layers read only what cannot mix rows, such as a causal mask.
            self._on_call(func, args)
        if func is Tensor.data_ptr:
            recorder.on_address(args[0])
        elif func in _RECURRENT and args[0].is_cuda and any(type(a) is float and a for a in args):
            # cuDNN keeps a state for the rate of dropout, which it sets up before any operator.
            args = [0.0 if type(each) is float else each for each in args]
            recorder.has_fused_draws = True
        elif func is F.batch_norm and self._is_ours(caller.f_locals.get("self")):
            func = self._batch_norm
        elif func is F.one_hot and (*args[1:], kwargs.get("num_classes", -1))[0] != -1:
            func = self._one_hot
        elif func in (Tensor.__getitem__, Tensor.__setitem__):
            self._note_slices(*args[:2])
        result = func(*args, **kwargs)
        if func in _SQUEEZING and (len(args) + len(kwargs) == 1 or result.ndim == args[0].ndim):
            lengths.pinned(self._lengths.counts)  # With another count, an axis may shrink to 1.
        # The number of parts goes by a length. The last axis holds features, whose number is fixed.
        if func in _TAKING_APART and (not result or result[0].shape[-1:] == args[0].shape[-1:]):
            self._lengths.loose_ends.add(f"made {len(result)} parts")
        if not is_copied or is_in_function or func in _NO_LENGTHS:
            return result  # A kernel's launcher needs plain lengths, and `kernels.py` judges it.
        return self._lengths.on_read(result, recorder.has_dynamic_shapes)

    def _on_call(self, func: Any, args: Any) -> None:
        recorder = self._recorder
        if func in _READING:
            for tensor in tensors_in(args):
                recorder.on_read(tensor)
            if func in _TO_PYTHON:
                recorder.note(Mark.TO_PYTHON, args[0])
        elif func in _ON_GRADIENTS:
            raise refuse("hooks, reads or computes a gradient in its forward")
        elif func == _TENSOR.data.__set__ and not recorder.is_made(args[0]):
            if recorder.is_from_rows(args[1]):
                raise NotRowWise("sets `.data` from its rows", on_any_axis=True, gathers=True)
            recorder.note(Mark.KEPT, args[1])
            recorder.written.add(compat.storage_id(args[1]))

    def _note_slices(self, tensor: Tensor, index: Any) -> None:
        """On a few rows `x[:16]` is all of `x`, and torch skips the operation."""
        parts = [x for x in (index if isinstance(index, tuple) else (index,)) if x is not None]
        spans = [x.ndim if getattr(x, "dtype", None) is torch.bool else 1 for x in parts]
        for place, part in enumerate(parts):
            is_from_end = any(each is ... for each in parts[:place])
            axis = tensor.ndim - sum(spans[place:]) if is_from_end else sum(spans[:place])
            if isinstance(part, slice) and int in (type(part.stop), type(part.start or None)):
                self._recorder.note(Mark.SLICED, tensor, dim=axis, part=part)

    def _one_hot(self, *args: Any, **kwargs: Any) -> Any:
        self._recorder.is_checking = True
        try:
            return F.one_hot(*args, **kwargs)
        finally:
            self._recorder.is_checking = False

    def _batch_norm(self, input: Tensor, *running: Any, **options: Any) -> Tensor:
        """It will see the whole batch's statistics, so to a trial they are constants."""
        if not options["training"]:
            return F.batch_norm(input, *running, **options)
        if not self._recorder.is_from_rows(input):
            raise NotRowWise("normalises something that has no rows")
        self.has_batch_norm = True
        weight, bias = options["weight"], options["bias"]
        dtype = input.dtype if weight is None else weight.dtype
        ones = torch.ones(input.shape[1], dtype=dtype, device=input.device)
        return F.batch_norm(input, ones - 1, ones, weight, bias)


def _caller(func: Any) -> FrameType:
    """Of `func`. If that is written in Python, it and torch's helper stand in between."""
    frame: Any = sys._getframe(2)
    code = getattr(func, "__code__", None)
    while frame.f_code is code or frame.f_globals.get("__name__") == "torch.overrides":
        frame = frame.f_back
    return frame  # type: ignore[no-any-return]
