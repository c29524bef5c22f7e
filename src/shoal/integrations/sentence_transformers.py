"""The trainers of sentence-transformers, on the whole-batch loop.

Here the loss is a module that calls the model, and may hold other models and weights of its own.
The rest is `transformers.py`'s: shown one process, the library's samplers, losses and evaluators
already do what they would there.
"""

from collections.abc import Iterator
from contextlib import nullcontext
from copy import deepcopy
from functools import wraps
from typing import Any

import torch
from torch import nn

from shoal import compat
from shoal.integrations.extras import needs_extra
from shoal.integrations.models import distribute_once, is_sharded
from shoal.whole.model import PART_OF_THE_SCRIPT, DistributedModel

with needs_extra("sentence-transformers"):
    import sentence_transformers as stock
    from sentence_transformers.base.model import BaseModel
    from sentence_transformers.base.model_card import BaseModelCardData
    from sentence_transformers.base.modules import Module
    from sentence_transformers.base.trainer import BaseTrainer
    from transformers import PreTrainedModel

from shoal.integrations.transformers import Trainer

__all__ = ["CrossEncoderTrainer", "SentenceTransformerTrainer", "SparseEncoderTrainer"]

# These pass one dict along and change it, so they would always be opened. Watching them would be
# costly too: they hold a tokenizer, and a model card that grows with every log.
PART_OF_THE_SCRIPT.update([BaseModel, Module])

_stock_to_dict = BaseModelCardData.to_dict


@wraps(_stock_to_dict)
def _card_to_dict(card: Any) -> Any:
    """Writing a card calls the model, and the chief must be able to save a model by itself."""
    model = card.model
    distributed = None if model is None else compat.hooks.attached(model, DistributedModel)
    with distributed.context.alone() if distributed and not is_sharded(model) else nullcontext():
        return _stock_to_dict(card)


BaseModelCardData.to_dict = _card_to_dict  # type: ignore[method-assign, assignment]


class _LossOfBatch(nn.Module):
    """A loss as a trial needs it: a module that takes the collator's batch."""

    def __init__(self, loss: nn.Module) -> None:
        super().__init__()
        self.loss = loss

    def forward(self, **batch: Any) -> Any:
        return self.loss(*BaseTrainer.collect_features(None, batch))  # type: ignore[arg-type]


class _EncoderTrainer(Trainer, BaseTrainer):
    def _distribute(self, model: Any) -> None:
        """Also the other models and weights that the losses hold."""
        super()._distribute(model)
        losses = self.loss.values() if isinstance(self.loss, dict) else [self.loss]
        self._callers = {loss: _LossOfBatch(loss) for loss in losses}
        held = nn.ModuleList(losses)
        for part in held.modules():  # The batch is whole, so this would only bring a warning.
            if getattr(part, "gather_across_devices", False):
                vars(part).update(gather_across_devices=False)
        for other in _models_in(held):
            if self._taken().isdisjoint(other.parameters()):  # Or it is the model, or tied to it.
                distribute_once(self._strategy, other, is_sharded(model))
        # Weights such as a classifier's meet the whole batch, and need only be kept alike.
        taken = self._taken()
        if rest := [weight for weight in held.parameters() if weight not in taken]:
            self._other_weights = self._strategy.distribute(nn.ParameterList(rest))

    def _taken(self) -> set[nn.Parameter]:
        """The weights that are distributed already."""
        models = [record.model() for record in self._strategy._whole("Trainer").replica.models]
        return {weight for each in models if each is not None for weight in each.parameters()}

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        usual, sums = super().compute_loss, self.accum_loss_components

        def compute() -> Any:
            """A probe calls this again, and the library changes both the batch and its sums."""
            self.accum_loss_components = deepcopy(sums)
            return usual(model, {**inputs}, return_outputs, num_items_in_batch)

        name = inputs.get("dataset_name", "")
        loss = self.loss.get(name) if isinstance(self.loss, dict) else self.loss
        distributed = compat.hooks.attached(self.model, DistributedModel)
        # Without gradients skipped positions are NaN, which a mean's mask of zeros does not hide.
        may_skip = self._skip_padding and torch.is_grad_enabled() and not return_outputs
        if may_skip and distributed and loss in self._callers:
            return distributed.loss_only.compute(inputs, compute, self._callers[loss])
        return compute()

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        super().save_model(*args, **kwargs)
        if self.model.model_card_data.generate_widget_examples:
            self.model.eval()  # Writing the card has done so on the chief.


def _models_in(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from [child] if isinstance(child, (BaseModel, PreTrainedModel)) else _models_in(child)


class SentenceTransformerTrainer(_EncoderTrainer, stock.SentenceTransformerTrainer):
    """The stock class, with the work divided as by `shoal.integrations.transformers.Trainer`.

    The loss sees the whole batch, so every other row is an in-batch negative. Models that the loss
    holds, such as a guide, are distributed too, and evaluators divide their work.
    """


class CrossEncoderTrainer(_EncoderTrainer, stock.CrossEncoderTrainer):
    """As `SentenceTransformerTrainer`, for a `CrossEncoder`."""


class SparseEncoderTrainer(_EncoderTrainer, stock.SparseEncoderTrainer):
    """As `SentenceTransformerTrainer`, for a `SparseEncoder`."""
