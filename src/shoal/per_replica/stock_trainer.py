"""Noticing Hugging Face's own `Trainer` around a prepared model."""

import inspect
import sys

from shoal.base.refusals import refuse

_MODULE = "transformers.trainer"


def refuse_if_calling() -> None:
    """Raise if it is among the callers."""
    frame = inspect.currentframe() if _MODULE in sys.modules else None
    while frame is not None and frame.f_globals.get("__name__") != _MODULE:
        frame = frame.f_back
    if frame is not None:
        refuse(
            "stock_trainer",
            "Hugging Face's `Trainer` is running a model from `strategy.prepare`. It knows nothing "
            "of the other replicas' rows, so its losses and gradients can be wrong, and every "
            "replica writes checkpoints. Use `from shoal.integrations.transformers import "
            "Trainer`, and give that the plain model and the plain datasets.",
        )
