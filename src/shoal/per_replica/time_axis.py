"""Noticing a batch that was cut along time.

A ready-made batch is cut along its first dimension, and nothing in it says that this holds rows.
But a layer that takes time first knows which axis it runs along.
"""

from functools import partial
from typing import Any

from torch import Tensor, nn

from shoal import compat
from shoal.base.refusals import refuse
from shoal.step.replica import Replica

_CUT_ALONG_TIME = (
    "Batches are cut and weighted by their first dimension, but `{}` has `batch_first=False`, and "
    "takes that for time. Make the batches batch-first and transpose them in the loop, or build "
    "them in a `collate_fn`, or use `shoal.distribute(model)` in place of `prepare`."
)


def watch_time_first_layers(
    model: nn.Module, share: Tensor, rows: float, replica: Replica
) -> list[compat.hooks.Handle]:
    """Hooks for one call of `model` on `share`, which has `rows` of a batch."""
    is_cut = replica.num_replicas > 1 and share.ndim > 1 and share.shape[0] == rows
    if not is_cut or share.shape[1] == rows:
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
