"""Noticing a model that draws one number for its whole batch, as LayerDrop does.

In a batch loop each replica has its own random streams, so each makes that draw for its own share.
The sign of it is that replicas' backwards reach different parameters. But so they do in a mixture
of experts, which is right. So the model's next call is watched for a draw of a single number.
"""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shoal import compat
from shoal.base.refusals import refuse
from shoal.tensors.digests import digest

_DRAWS = {"rand", "randn", "randint", "bernoulli", "bernoulli_", "uniform_", "random_"}
_OWN_DRAW = (
    "Replicas ran different layers of a model that draws single random numbers, as LayerDrop does. "
    "In a batch loop each replica has its own random stream, so each drew for its own share, where "
    "one process draws once. Draw from a generator that all seed alike, or use "
    "`shoal.distribute(model)` in place of `prepare`."
)


def watch_this_call(module: nn.Module, rows: int) -> None:
    """For a forward pre-hook. The call raises when it ends, if it has drawn a single number."""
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
