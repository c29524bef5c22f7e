"""Noticing Hugging Face's own `Trainer` around a prepared model."""

import inspect
import sys

from shoal.base.errors import warn_on_chief

_MODULE = "transformers.trainer"


def tell_if_calling(rank: int) -> bool:
    """Warn if it is among the callers. Returns whether it is."""
    frame = inspect.currentframe() if _MODULE in sys.modules else None
    while frame is not None and frame.f_globals.get("__name__") != _MODULE:
        frame = frame.f_back
    if frame is not None:
        warn_on_chief(
            "Hugging Face's `Trainer` is running a model from `strategy.prepare`. It knows nothing "
            "of the other replicas' rows, so its losses and gradients can be wrong, and every "
            "replica writes checkpoints. Use `from shoal.integrations.transformers import "
            "Trainer`, and give that the plain model and the plain datasets.",
            rank,
        )
    return frame is not None
