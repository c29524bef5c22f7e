"""A strategy for Lightning's `Trainer`, on the whole-batch loop.

Every replica runs the one-process trainer on the whole batch. So this builds on Lightning's
strategy for a single device, which reduces nothing and injects no sampler, and adds the ranks.
"""

import os
import signal
import socket
import threading
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from shoal.base.errors import warn_on_chief
from shoal.base.nests import map_tensors
from shoal.integrations.extras import needs_extra
from shoal.integrations.models import distribute_once, is_sharded, load_optimizer_state, moves_whole
from shoal.sharding.blocks import Shard
from shoal.sharding.model import gathered_on_chief
from shoal.state.streams import Streams
from shoal.step.prepared import PreparedModel
from shoal.strategies.auto import get_strategy
from shoal.tensors.digests import digest_text
from shoal.whole.boundary import as_plain
from shoal.whole.model import PART_OF_THE_SCRIPT

with needs_extra("lightning"):
    from lightning.fabric.plugins.environments import LightningEnvironment
    from lightning.fabric.utilities.seed import pl_worker_init_function
    from lightning.pytorch import LightningModule
    from lightning.pytorch.strategies import SingleDeviceStrategy
    from lightning.pytorch.utilities import rank_zero_only
    from lightning.pytorch.utilities.model_helpers import is_overridden

__all__ = ["ShoalStrategy"]

T = TypeVar("T")

PART_OF_THE_SCRIPT.add(LightningModule)


class ShoalStrategy(SingleDeviceStrategy):
    """`Trainer(strategy=ShoalStrategy())` gives one process's result on the job's replicas.

    A loader's batch is the whole batch. Every replica constructs this, and waits for the others.
    It starts no process: `shoal run`, torchrun or a scheduler does.

    `prepare_data` runs once on each host, and must end within the timeout. Gradients are exchanged
    once an optimizer step; or after every batch, if the model is sharded or `backward` or
    `on_after_backward` is overridden. The model stays distributed after `fit`.

    Args:
        shard: As for `distribute`. Checkpoints still hold whole tensors.
        batch_dim: As for `distribute`.
    """

    strategy_name = "shoal"

    def __init__(self, *, shard: Shard = False, batch_dim: int | None = None) -> None:
        self._shoal = shoal = get_strategy()
        super().__init__(shoal.device)
        self._shard = False if shard is None else shard
        self._batch_dim = batch_dim
        self._has_postponed = False  # Whether gradients await their exchange.
        self._has_skipped = False
        self._has_sigterm = False  # Whether this replica is holding one back.
        self._lightnings_handler: Any = None

        self.global_rank = rank_zero_only.rank = shoal.replica_id  # type: ignore[attr-defined]
        name = torch.tensor([digest_text(socket.gethostname()) >> 1], device="cpu")
        self._hosts = shoal.gather(name).tolist()
        host = self._hosts[self.global_rank]
        self.local_rank = self._hosts[: self.global_rank].count(host)
        self.node_rank = list(dict.fromkeys(self._hosts)).index(host)
        # Lightning's own choice would refuse `srun --ntasks`, and save from a signal handler, in
        # the middle of a step.
        self.cluster_environment = LightningEnvironment()
        # The trainer puts its `devices` and `num_nodes` here, and then calls `set_world_ranks`.
        self.parallel_devices: list[torch.device] = []
        self.num_nodes = 1

    # ---- Ranks and devices ----

    @property
    def is_global_zero(self) -> bool:
        return self.global_rank == 0

    @property
    def world_size(self) -> int:
        """The number of replicas, except to the check that follows a step which returns None.

        Lightning forbids that if the size is over 1, as some ranks might skip alone. Here all do.
        """
        is_that_check, self._has_skipped = self._has_skipped, False
        return 1 if is_that_check else self._shoal.num_replicas

    @world_size.setter
    def world_size(self, _: int) -> None:
        """The base class sets it to 1."""

    def set_world_ranks(self) -> None:
        """Take this replica's device, and refuse `devices` or `num_nodes` that do not fit."""
        assert self.accelerator is not None
        devices, size = self.parallel_devices, self._shoal.num_replicas
        count, nodes = len(devices), len(set(self._hosts))
        on_host = self._hosts.count(self._hosts[self.global_rank])
        is_shoals = size > 1 and devices[0].type == self._shoal.device.type != "cpu"
        self._root_device = self._shoal.device if is_shoals else devices[0]

        problem = (
            f"The Trainer has devices={count} and num_nodes={self.num_nodes}, but this job has "
            f"{_several(size, 'replica')} on {_several(nodes, 'host')}. `ShoalStrategy` starts no "
            f"processes: run `shoal run -n {count * self.num_nodes} train.py`, or pass `devices=1` "
            "and no `num_nodes`, which fits any job."
        )
        is_default = count == self.accelerator.auto_device_count()  # Every GPU, or one CPU.
        fits = self.num_nodes in (1, nodes) and (count in (1, on_host) or is_default)
        if not fits and count * self.num_nodes != size:
            raise ValueError(problem)
        if count > on_host and count * self.num_nodes > size:
            warn_on_chief(problem, self.global_rank)
        if is_shoals and self._root_device not in devices and devices != [torch.device("cuda", 0)]:
            raise ValueError(
                f"The Trainer has devices={[device.index for device in devices]}, but this replica "
                f"is on {self._root_device}. Choose GPUs with CUDA_VISIBLE_DEVICES instead."
            )
        self.num_nodes = nodes

    # ---- Agreeing. Values need no `reduce` or `all_gather`: they are the whole batch's ----

    def barrier(self, name: str | None = None, *args: Any, **kwargs: Any) -> None:
        self._shoal.barrier()
        if name == "pre_setup":  # Only some have run `prepare_data`, which may draw at random.
            streams = Streams.of_process([self.root_device])
            streams.set_state(self._shoal.broadcast(streams.get_state()))

    def broadcast(self, obj: T, src: int = 0) -> T:
        """Takes paths, and what Shoal's `broadcast` does. Nothing is pickled."""
        is_path = isinstance(obj, Path)
        is_path, value = self._shoal.broadcast((is_path, str(obj) if is_path else obj), src)
        return cast(T, Path(cast(str, value)) if is_path else value)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return not self._shoal.any(not decision) if all else self._shoal.any(decision)

    def process_dataloader(self, dataloader: Any) -> Any:
        """Under `seed_everything(workers=True)`, seed every replica's workers as the chief's."""
        seeds_workers = int(os.environ.get("PL_SEED_WORKERS", 0))
        if seeds_workers and getattr(dataloader, "worker_init_fn", ...) is None:
            dataloader.worker_init_fn = partial(pl_worker_init_function, rank=0)
        return dataloader

    # ---- SIGTERM. Lightning stops after the batch in which its handler has run ----

    def _agree_on_sigterm(self) -> None:
        """Hold the signal back, and run Lightning's handler on all replicas once any has had it.

        Otherwise one would stop a batch before the others. The handler also runs the script's own,
        and Lightning puts that back when it ends.
        """
        if self._shoal.num_replicas == 1 or threading.current_thread() != threading.main_thread():
            return
        if signal.getsignal(signal.SIGTERM) != self._note_sigterm:
            self._lightnings_handler = signal.signal(signal.SIGTERM, self._note_sigterm)
        has_run = self._module.trainer.received_sigterm  # The signal may have come before ours.
        if self._shoal.any(self._has_sigterm or has_run):
            self._has_sigterm = False
            if not has_run:
                self._lightnings_handler(signal.SIGTERM, None)

    def _note_sigterm(self, *_: object) -> None:
        self._has_sigterm = True

    on_train_start = on_train_end = _agree_on_sigterm

    # ---- The model ----

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    def model_to_device(self) -> None:
        if moves_whole(self._shoal, self._module, self._shard):
            super().model_to_device()

    def _setup_model(self, model: nn.Module) -> nn.Module:
        """Lightning calls this at each `fit`, `test` and so on, before it makes the optimizers."""
        distribute_once(self._shoal, model, self._shard, self._batch_dim)
        return model

    def teardown(self) -> None:
        """The model stays distributed, and so it stays on its device."""
        # After an error the model may lack weights, and failing to move it would hide the error.
        module = self.lightning_module
        if self._shoal.num_replicas == 1 and module is not None and PreparedModel.of(module):
            return super().teardown()
        assert self.accelerator is not None
        self.precision_plugin.teardown()
        self.accelerator.teardown()
        self.checkpoint_io.teardown()

    # ---- Steps ----

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        output = super().training_step(*args, **kwargs)
        self._agree_on_sigterm()
        if output is None and self._module.automatic_optimization:
            self._exchange_postponed()
            self._has_skipped = True
        return output

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        self._agree_on_sigterm()
        return super().validation_step(*args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        self._agree_on_sigterm()
        return super().test_step(*args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        """Predictions are plain tensors, so that the chief can save them by itself."""
        return map_tensors(as_plain, super().predict_step(*args, **kwargs))

    def backward(self, *args: Any, **kwargs: Any) -> Tensor:
        self._has_postponed = self._may_postpone()
        with self._shoal.no_sync() if self._has_postponed else nullcontext():
            return super().backward(*args, **kwargs)

    def _may_postpone(self) -> bool:
        """Whether gradients are only accumulating, with no hook to look at them meanwhile."""
        module = self._module
        trainer: Any = module.trainer  # Its `callbacks` are public, but it does not declare them.
        return (
            module.automatic_optimization
            and trainer.fit_loop._should_accumulate()
            and not is_sharded(module)  # Each replica would have to hold whole gradients.
            and not is_overridden("backward", module)
            and not any(is_overridden("on_after_backward", x) for x in (module, *trainer.callbacks))
        )

    def _exchange_postponed(self) -> None:
        """A skipped batch has no backward to do this before clipping. One that adds zeros does."""
        if self._has_postponed:
            trained = (p for p in self._module.parameters() if p.requires_grad)
            zeros = {p: torch.zeros_like(p.grad) for p in trained if p.grad is not None}
            torch.autograd.backward(list(zeros), list(zeros.values()))
            self._has_postponed = False

    # ---- Checkpoints ----

    def save_checkpoint(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        """Only the chief writes, so all first gather the shards, those of callbacks too."""
        super().save_checkpoint(gathered_on_chief(checkpoint, self.is_global_zero), *args, **kwargs)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            load_optimizer_state(optimizer, state)


def _several(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
