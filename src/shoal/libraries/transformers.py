"""What Transformers needs in the whole-batch loop, even if Shoal's `Trainer` is never imported."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from shoal.base.refusals import refuse
from shoal.compat.trainer import SET_UP_DEVICES, setting_up
from shoal.step.prepared import PreparedModel
from shoal.whole.context import Context

_INTEGRATED = ("sentence_transformers", "transformers", "trl")


def adopt_arguments(module: Any, context: Context) -> None:
    """Given `transformers.training_args`, have new arguments take this replica's device alone."""
    if SET_UP_DEVICES in vars(module.TrainingArguments):
        stand_in = setting_up(context.replica.device)
        _replace(module.TrainingArguments, SET_UP_DEVICES, stand_in, context)


def adopt_trainer(module: Any, context: Context) -> None:
    """Given `transformers.trainer`, have stock trainers refuse distributed models."""
    for name in "train", "evaluate", "predict":
        _replace(module.Trainer, name, _refusing_stock(getattr(module.Trainer, name)), context)


def _replace(kind: type, name: str, stand_in: object, context: Context) -> None:
    context.patches.callback(setattr, kind, name, vars(kind)[name])
    setattr(kind, name, stand_in)


def _refusing_stock(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def checked(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        kinds = [(kind.__module__.partition(".")[0], kind.__name__) for kind in type(trainer).mro()]
        records = filter(None, map(PreparedModel.of, trainer.model.modules()))
        if "shoal" not in dict(kinds) and any(record.is_whole_batch for record in records):
            package, name = next(kind for kind in kinds if kind[0] in _INTEGRATED)
            refuse(
                "stock_trainer",
                f"The stock `{name}` cannot run a model from `distribute`. Leave that call out, "
                f"and use `from shoal.integrations.{package} import {name}`; or, for a class that "
                f"is not there, `class Mine(shoal.integrations.transformers.Trainer, {name})`. "
                "The whole batch is then `per_device_train_batch_size` times the replicas.",
            )
        return method(trainer, *args, **kwargs)

    return checked
