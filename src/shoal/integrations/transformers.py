"""Hugging Face's `Trainer`, on the whole-batch loop.

Every replica runs the stock one-process loop on distributed models. What is left to do here is to
let only the chief write, and to pass a sharded model's state through whole state dicts. No private
method is overridden, since one that Transformers renamed would simply never be called.
"""

from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn
from torch.utils.serialization import config

from shoal import compat, libraries
from shoal.base.errors import CheckpointError
from shoal.base.refusals import refuse
from shoal.compat.trainer import require_private_names
from shoal.integrations.extras import needs_extra
from shoal.integrations.models import distribute_once, is_sharded, moves_whole, own_optimizer_state
from shoal.integrations.trl_setup import adapting_trl
from shoal.sharding.blocks import Shard
from shoal.sharding.model import gathered_on_chief, whole_on_chief
from shoal.step.prepared import PreparedModel
from shoal.strategies.auto import get_strategy
from shoal.strategies.devices import move_model
from shoal.whole.model import DistributedModel

with needs_extra("transformers"):
    import transformers
    from transformers.trainer import TRAINER_STATE_NAME
    from transformers.trainer_utils import get_last_checkpoint

    from shoal.integrations.transformers_arguments import adopting

__all__ = ["Trainer"]

require_private_names()


class Trainer(transformers.Trainer):
    """`transformers.Trainer`, with the work divided among `shoal.get_strategy()`'s replicas.

    The whole batch is `per_device_train_batch_size` times the replicas, and likewise in evaluation.
    Results are those of one process with that batch. Every replica makes the same calls and gets
    the same metrics and predictions, and only the chief logs and writes. For another trainer
    class, inherit from both, with this one first.

    Args:
        shard: Divide weights, gradients and optimizer state too, as `shoal.distribute` does.
        skip_padding: Leave out padding, and logits without a label, whenever only the loss leaves
            the model and that changes nothing. The other arguments are stock.
    """

    model: Any  # These two are None only until the stock code has made them.
    optimizer: Any

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for earlier in cls.mro()[: cls.mro().index(Trainer)]:
            is_foreign = issubclass(earlier, transformers.Trainer) and Trainer not in earlier.mro()
            if is_foreign and "__init__" in vars(earlier):
                raise TypeError(
                    f"`{earlier.__name__}` would be set up for one replica's batch. Put Shoal's "
                    f"class first: `class {cls.__name__}(Trainer, {earlier.__name__})`."
                )

    def __init__(
        self, *args: Any, shard: Shard = False, skip_padding: bool = True, **kwargs: Any
    ) -> None:
        self._skip_padding, self._wants_outputs = skip_padding, True
        self._strategy, self._shard = get_strategy(), False if shard is None else shard
        self._while_resuming = ExitStack()
        libraries.show_one_process(self._strategy._whole("Trainer"), is_for_trainer=True)
        given, replicas = [*args, *kwargs.values()], self._strategy.num_replicas
        with adapting_trl(self, replicas, skip_padding, given), adopting(given, self._strategy):
            super().__init__(*args, **kwargs)
        self._rows = self.args.train_batch_size  # The stock code, too, reads this only once.
        self._distribute(self.model)
        self.callback_handler.callbacks.insert(0, _Checkpoints(self))  # Others may read its files.

    # ---- Setting up ----

    def create_accelerator_and_postprocess(self) -> None:
        """Whatever a trainer is about to use goes through the accelerator, even in `__init__`."""
        with adopting([self.args], self._strategy):  # A subclass may have made a copy.
            super().create_accelerator_and_postprocess()
        accelerator = self.accelerator
        vars(accelerator).update(
            prepare_model=partial(self._prepare_model, accelerator.prepare_model),
            prepare_data_loader=partial(self._prepare_loader, accelerator.prepare_data_loader),
            prepare_optimizer=partial(self._prepare_optimizer, accelerator.prepare_optimizer),
            no_sync=self._no_sync,
        )

    def _no_sync(self, model: nn.Module) -> Any:
        # Postponing a sharded model's exchange would keep whole gradients on every replica.
        return nullcontext() if is_sharded(model) else self._strategy.no_sync()

    def _prepare_model(self, stock: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        self._distribute_if_new()
        if PreparedModel.of(model) is None and model not in self.model.modules():
            # The trained model's classes of blocks need not be a teacher's or a reward model's.
            shard = is_sharded(self.model)
            if moves_whole(self._strategy, model, shard) and not hasattr(model, "hf_device_map"):
                move_model(model, self.args.device)
            distribute_once(self._strategy, model, shard)
        return stock(model, *args, **kwargs)

    def _prepare_loader(self, stock: Any, *args: Any, **kwargs: Any) -> Any:
        self._distribute_if_new()
        return stock(*args, **kwargs)

    def _prepare_optimizer(self, stock: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if is_sharded(self.model) and compat.hooks.takes_step_hooks(optimizer):  # It is no wrapper.
            optimizer.register_load_state_dict_pre_hook(own_optimizer_state)
        return stock(optimizer, *args, **kwargs)

    def _distribute_if_new(self) -> None:
        """A subclass's `__init__` may run the model, and `model_init` makes one in each `train`."""
        if PreparedModel.of(self.model) is None:
            self._distribute(self.model)

    def _distribute(self, model: Any) -> None:
        device, shards = self._strategy.device, self._shard is not False or is_sharded(model)
        if shards and self.args.use_cpu and device.type != "cpu":
            raise ValueError(
                f"With `use_cpu=True` the batches are on the CPU, but the shards would be on "
                f"{device}. Hide the GPUs instead, with `CUDA_VISIBLE_DEVICES=`."
            )
        distribute_once(self._strategy, model, self._shard)

    @property
    def place_model_on_device(self) -> bool:
        model = self.model if isinstance(self.model, nn.Module) else nn.Module()  # By `model_init`.
        return self._may_place_model and moves_whole(self._strategy, model, self._shard)

    @place_model_on_device.setter
    def place_model_on_device(self, may: bool) -> None:
        self._may_place_model = may

    def is_world_process_zero(self) -> bool:
        return self._strategy.is_chief

    is_local_process_zero = is_world_process_zero  # So no other host's first process logs.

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
        # A probe computes the loss again, and another trainer's `compute_loss` may keep metrics.
        is_stock = stock.func.__func__ is transformers.Trainer.compute_loss
        if is_read or is_returned or not (is_stock and self._skip_padding and distributed):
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

    # ---- Saving and resuming ----

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """The chief writes the model. If that is sharded, every replica must call this."""
        strategy, shards = self._strategy, is_sharded(self.model)
        whole = whole_on_chief(self.model, strategy.is_chief) if shards else nullcontext()
        with whole, strategy.alone():  # Writing a model card may run the model.
            if strategy.is_chief:
                super().save_model(output_dir, _internal_call=True)  # A push would save again.
        if shards:
            strategy.barrier()
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)
        if (
            shards
            and _internal_call
            and output_dir
            and self.optimizer
            and not self.args.save_only_model
        ):
            self._gather_optimizer_state()

    def _gather_optimizer_state(self) -> None:
        """This is a checkpoint, so the chief is about to ask for the state, by itself."""
        optimizer = self.optimizer
        vars(optimizer).pop("state_dict", None)  # The last checkpoint may have failed.
        whole = gathered_on_chief(optimizer.state_dict(), self._strategy.is_chief)

        def give_once() -> Any:  # Torch's hooks cannot remove themselves while they run.
            del optimizer.state_dict
            return whole

        if self._strategy.is_chief:
            optimizer.state_dict = give_once

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        folder = resume_from_checkpoint
        if folder is True:
            has_run = Path(self.args.output_dir or "").is_dir()
            latest = get_last_checkpoint(self.args.output_dir) if has_run else None
            folder = self._strategy.broadcast(latest)
        with self._while_resuming:
            if folder:
                self._require_seen_by_all(folder)
            if folder and is_sharded(self.model):  # Or each would read the whole optimizer state.
                self._while_resuming.callback(setattr, config.load, "mmap", config.load.mmap)
                config.load.mmap = True
            return super().train(folder or resume_from_checkpoint, *args, **kwargs)

    def _require_seen_by_all(self, folder: Any) -> None:
        is_seen = Path(folder, TRAINER_STATE_NAME).is_file()
        if self._strategy.any(is_seen) and not self._strategy.consensus(is_seen):
            raise CheckpointError(
                f"Only some replicas can see the checkpoint {folder}. The chief writes checkpoints "
                "and all read them, so put `output_dir` on a file system that all hosts share."
            )


class _Checkpoints(transformers.TrainerCallback):
    """What follows the loading or saving of a checkpoint."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._trainer._while_resuming.close()
        before, rows = state.train_batch_size, self._trainer._rows
        if before not in (None, rows) and not args.auto_find_batch_size:
            refuse(
                "changed_batch",
                f"The checkpoint was trained on batches of {before} rows, and this run has {rows}. "
                f"`Trainer` counts steps, so step {state.global_step} is now another place in "
                "the data and in the schedule. To carry on as before, make "
                f"`per_device_train_batch_size` times the replicas {before}.",
                CheckpointError,
            )
            state.train_batch_size = rows

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # The others may have looked for the folder before it was there, and a model card may have
        # left the chief's model in eval mode. This also waits for the files.
        trainer, model = self._trainer, self._trainer.model
        best, training = trainer._strategy.broadcast((state.best_model_checkpoint, model.training))
        state.best_model_checkpoint = best
        if model.training != training:
            model.train(training)
        if args.load_best_model_at_end and best:
            trainer._require_seen_by_all(best)
