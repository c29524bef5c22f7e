"""Noticing, in a model's forward, that the loop cannot give one process's result."""

import inspect
import random
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shoal import compat
from shoal.base.refusals import refuse
from shoal.tensors.digests import digest

_TRAINER = "transformers.trainer"
_DRAWS = {"rand", "randn", "randint", "bernoulli", "bernoulli_", "uniform_", "random_"}
_OWN_DRAW = (
    "Replicas ran different layers of a model that draws single random numbers, as LayerDrop does. "
    "In a batch loop each replica has its own random stream, so each drew for its own share, where "
    "one process draws once. Draw from a generator that all seed alike, or use "
    "`shoal.distribute(model)` in place of `prepare`."
)
_CUT_ALONG_TIME = (
    "Batches are cut and weighted by their first dimension, but `{}` has `batch_first=False`, and "
    "takes that for time. Make the batches batch-first and transpose them in the loop, or build "
    "them in a `collate_fn`, or use `shoal.distribute(model)` in place of `prepare`."
)


def refuse_stock_trainer() -> None:
    """Raise if Hugging Face's own `Trainer` is among the callers."""
    frame = inspect.currentframe() if _TRAINER in sys.modules else None
    while frame is not None and frame.f_globals.get("__name__") != _TRAINER:
        frame = frame.f_back
    if frame is not None:
        refuse(
            "stock_trainer",
            "Hugging Face's `Trainer` is running a model from `strategy.prepare`. It knows nothing "
            "of the other replicas' rows, so its losses and gradients can be wrong, and every "
            "replica writes checkpoints. Use `from shoal.integrations.transformers import "
            "Trainer`, and give that the plain model and the plain datasets.",
        )


def watch_time_first_layers(
    model: nn.Module, share: Tensor, rows: float
) -> list[compat.hooks.Handle]:
    """Hooks for one call of `model` on `share`, which has `rows` of a batch.

    A ready-made batch is cut along its first dimension, and nothing in it says that this holds
    rows. But a layer that takes time first knows which axis it runs along.
    """
    if share.ndim < 2 or share.shape[0] != rows or share.shape[1] == rows:
        return []
    hooks: list[compat.hooks.Handle] = []

    @compat.eager
    def check(name: str, layer: nn.Module, args: Any) -> None:
        x = args[0] if args else None
        if isinstance(x, Tensor) and x.ndim == 3 and x.shape[:2] == share.shape[:2]:
            compat.hooks.remove_all(hooks)
            refuse("time_first", _CUT_ALONG_TIME.format(name))

    for name, layer in model.named_modules():
        if isinstance(layer, (nn.RNNBase, nn.MultiheadAttention)) and not layer.batch_first:
            if layer is model:  # Its hooks have run already.
                check(type(layer).__name__, layer, (share,))
            hooks.append(layer.register_forward_pre_hook(partial(check, name)))
    return hooks


def watch_single_draws(module: nn.Module, rows: int) -> None:
    """For a forward pre-hook. The call raises when it ends, if it has drawn a single number.

    Each replica makes such a draw, as LayerDrop's, for its own share. The sign of it is that
    replicas' backwards reach different parameters. But so they do in a mixture of experts, which is
    right. So the model's next call is watched.
    """
    mode, before = _SingleDraws(rows), _digest_other_streams()

    @compat.eager
    def after(module: nn.Module, args: Any, output: Any) -> None:
        handle.remove()
        mode.__exit__(None, None, None)
        if mode.has_drawn or before != _digest_other_streams():
            refuse("own_draws", _OWN_DRAW)

    handle = module.register_forward_hook(after, always_call=True)
    mode.__enter__()


def _digest_other_streams() -> int:
    return digest([hash(random.getstate()), np.random.get_state()])


class _SingleDraws(TorchFunctionMode):
    def __init__(self, rows: int) -> None:
        super().__init__()
        self.has_drawn = False
        self._shapes = [()] if rows == 1 else [(), (1,)]  # One for each row is no single draw.

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if torch.compiler.is_compiling() or (kwargs and kwargs.get("generator")):
            return result
        if getattr(func, "__name__", "") in _DRAWS and isinstance(result, Tensor):
            self.has_drawn |= result.shape in self._shapes
        return result
