"""Hugging Face's `Trainer`, on the whole-batch loop.

Every replica runs the stock one-process loop on a distributed model. What is left to do here is to
let only the chief write, and to pass a sharded model's state through whole state dicts.
"""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shoal import compat
from shoal.base.errors import CheckpointError
from shoal.base.refusals import refuse
from shoal.integrations.extras import needs_extra
from shoal.integrations.models import distribute_once, is_sharded, load_optimizer_state, moves_whole
from shoal.sharding.blocks import Shard
from shoal.sharding.model import gathered_on_chief
from shoal.strategies.auto import get_strategy
from shoal.whole.model import DistributedModel

with needs_extra("transformers", "accelerate", "transformers"):
    import accelerate  # noqa: F401  # Transformers would only miss it later.
    import transformers
    from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from shoal.integrations.transformers_process import adopt_accelerator, adopt_arguments

__all__ = ["Trainer"]

_SHARD_INSTEAD = "Leave it out, and to divide the weights use `Trainer(..., shard=True)`."
_REFUSED = {
    "deepspeed": f"DeepSpeed would take Shoal's place. {_SHARD_INSTEAD}",
    "fsdp": f"Accelerate's FSDP would take Shoal's place. {_SHARD_INSTEAD}",
    "parallelism_config": f"Accelerate's device mesh would take Shoal's place. {_SHARD_INSTEAD}",
    "auto_find_batch_size": (
        "One replica could run out of memory, and start again, without the others. Leave it out, "
        "and lower `per_device_train_batch_size` yourself."
    ),
    "enable_jit_checkpoint": (
        "Replicas would notice SIGTERM at different steps. Leave it out, and set `save_steps`."
    ),
}


class Trainer(transformers.Trainer):
    """`transformers.Trainer`, with the work divided among `shoal.get_strategy()`'s replicas.

    The whole batch is `per_device_train_batch_size` times the replicas, and likewise in evaluation.
    Results are those of one process with that batch. Every replica makes the same calls and gets
    the same metrics and predictions, and only the chief logs and writes.

    Args:
        shard: Divide weights, gradients and optimizer state too, as `shoal.distribute` does.
        skip_padding: Leave out padding, and logits without a label, whenever only the loss leaves
            the model and that changes nothing. The other arguments are stock.
    """

    model: Any  # These three are None only until the stock code has made them.
    optimizer: Any
    lr_scheduler: Any

    def __init__(
        self, *args: Any, shard: Shard = False, skip_padding: bool = True, **kwargs: Any
    ) -> None:
        self._skip_padding, self._wants_outputs = skip_padding, True
        self._strategy, self._shard = get_strategy(), False if shard is None else shard
        super().__init__(*args, **kwargs)
        self._distribute(self.model)

    # ---- Setting up ----

    def create_accelerator_and_postprocess(self) -> None:
        for name, reason in _REFUSED.items() if self._strategy.num_replicas > 1 else ():
            if getattr(self.args, name, None):
                raise ValueError(f"`{name}` cannot be used with Shoal's `Trainer`. {reason}")
        adopt_arguments(self.args, self._strategy)
        super().create_accelerator_and_postprocess()
        adopt_accelerator(self.accelerator, self._strategy)

    def call_model_init(self, trial: Any = None) -> Any:
        model = super().call_model_init(trial)
        if getattr(self, "is_in_train", False):  # Each `train()` starts from a new model.
            self._move_model_to_device(model, self.args.device)
            self._distribute(model)
        return model

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        if moves_whole(self._strategy, model, self._shard):
            super()._move_model_to_device(model, device)

    def _distribute(self, model: Any) -> None:
        device, shards = self._strategy.device, self._shard is not False or is_sharded(model)
        if shards and self.args.use_cpu and device.type != "cpu":
            raise ValueError(
                f"With `use_cpu=True` the batches are on the CPU, but the shards would be on "
                f"{device}. Hide the GPUs instead, with `CUDA_VISIBLE_DEVICES=`."
            )
        distribute_once(self._strategy, model, self._shard)

    def _get_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        loader = super()._get_dataloader(*args, **kwargs)
        seed_worker = loader.worker_init_fn
        if isinstance(seed_worker, partial) and "rank" in seed_worker.keywords:
            seed_worker.keywords["rank"] = 0  # All replicas' workers must draw the same batches.
        return loader

    def hyperparameter_search(self, *args: Any, **kwargs: Any) -> Any:
        if self._strategy.num_replicas > 1:
            raise ValueError(
                f"`hyperparameter_search` cannot run on {self._strategy.num_replicas} replicas, as "
                "each would choose its own trials. Search on one, or launch a job for each trial."
            )
        return super().hyperparameter_search(*args, **kwargs)

    # ---- Computing the loss ----

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        stock: Any = partial(
            super().compute_loss, model, inputs, num_items_in_batch=num_items_in_batch
        )
        distributed = compat.hooks.attached(self.model, DistributedModel)
        is_read = self.compute_loss_func or self.label_smoother
        is_returned = return_outputs and self._wants_outputs
        if is_read or is_returned or not self._skip_padding or distributed is None:
            return stock(return_outputs=return_outputs)
        loss = distributed.loss_only.compute(inputs, stock)
        return (loss, {}) if return_outputs else loss

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        """The stock code asks `compute_loss` for outputs, even if it is going to drop them."""
        is_stock = type(self).compute_loss is Trainer.compute_loss
        self._wants_outputs = not (prediction_loss_only and is_stock)
        try:
            return super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)
        finally:
            self._wants_outputs = True

    # ---- Saving ----

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """The chief writes the model. If that is sharded, every replica must call this."""
        if not is_sharded(self.model):
            return super().save_model(output_dir, _internal_call)
        weights = self._strategy.full_state_dict(self.model)
        if self.args.should_save:
            self._save(output_dir, state_dict=weights)
        self._strategy.barrier()
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        super()._save_checkpoint(*args, **kwargs)
        # The others may have looked for the folder before it was there. This also waits for it.
        best = self.state.best_model_checkpoint
        self.state.best_model_checkpoint = self._strategy.broadcast(best)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not is_sharded(self.model):
            return super()._save_optimizer_and_scheduler(output_dir)
        state = gathered_on_chief(self.optimizer.state_dict(), self._strategy.is_chief)
        if self.args.should_save:
            torch.save(state, Path(output_dir, OPTIMIZER_NAME))
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _save_rng_state(self, output_dir: str) -> None:
        if self.args.should_save:  # Replicas share their streams, so one file serves any number.
            super()._save_rng_state(output_dir)

    # ---- Loading ----

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        self._require_seen_by_all(resume_from_checkpoint)
        super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        self._require_seen_by_all(self.state.best_model_checkpoint)
        super()._load_best_model()

    def _require_seen_by_all(self, folder: Any) -> None:
        if not self._strategy.consensus(Path(folder).is_dir()):
            raise CheckpointError(
                f"Only some replicas can see the checkpoint {folder}. The chief writes checkpoints "
                "and all read them, so put `output_dir` on a file system that all hosts share."
            )

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not is_sharded(self.model):
            return super()._load_optimizer_and_scheduler(checkpoint)
        optimizer, scheduler = Path(checkpoint, OPTIMIZER_NAME), Path(checkpoint, SCHEDULER_NAME)
        if optimizer.is_file() and scheduler.is_file():  # Under `save_only_model` neither is.
            state = torch.load(optimizer, "cpu", weights_only=True, mmap=True)
            load_optimizer_state(self.optimizer, state)
            self.lr_scheduler.load_state_dict(torch.load(scheduler, weights_only=True))

    def _init_training_state(self, *args: Any, **kwargs: Any) -> Any:
        # The stock code warns unless the per-device batch equals the checkpoint's whole one.
        rows, per_device = self._train_batch_size, self.args.per_device_train_batch_size
        self.args.per_device_train_batch_size = rows
        try:
            position = super()._init_training_state(*args, **kwargs)
        finally:
            self.args.per_device_train_batch_size = per_device
        before, self.state.train_batch_size = self.state.train_batch_size, rows
        if before not in (None, rows):
            refuse(
                "changed_batch",
                f"The checkpoint was trained on batches of {before} rows, and this run has {rows}. "
                f"`Trainer` counts steps, so step {self.state.global_step} is now another place in "
                "the data and in the schedule. To carry on as before, make "
                f"`per_device_train_batch_size` times the replicas {before}.",
                CheckpointError,
            )
        return position
