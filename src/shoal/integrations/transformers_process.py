"""What Transformers and Accelerate are told of the job: one process, which may not be the chief.

Under a launcher both take themselves to be distributed, from the moment that `TrainingArguments` is
built. They would then cut batches up, pad them and wrap the model in DDP. In the whole-batch loop
every replica must instead do just what one process does, apart from logging and writing.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from accelerate import Accelerator, DistributedType, PartialState
from torch import nn
from transformers import TrainingArguments

from shoal.base.nests import map_tensors
from shoal.data import shares
from shoal.integrations.models import is_sharded
from shoal.strategies.strategy import Strategy
from shoal.whole.boundary import as_plain


def adopt_arguments(args: TrainingArguments, strategy: Strategy) -> None:
    """Make `args`, and Accelerate's global state, describe this replica as the only process."""
    device = torch.device("cpu") if args.use_cpu else strategy.device
    if device.type == "cuda":
        torch.cuda.set_device(device)  # Without LOCAL_RANK, building `args` chose the first GPU.
    # All instances share one dict. Filling it keeps the next from reading the launcher's variables.
    state = PartialState.__new__(PartialState)
    state.__dict__ = PartialState._shared_state
    vars(state).setdefault("debug", False)
    vars(state).update(distributed_type=DistributedType.NO, backend=None, _cpu=args.use_cpu)
    vars(state).update(device=device, num_processes=1, process_index=0, local_process_index=0)
    vars(args).update(distributed_state=state, _setup_devices=device)
    vars(args).update(_n_gpu=int(device.type == "cuda"), _strategy=strategy)
    if not isinstance(args, _ReplicaArguments):
        _mix_in(_ReplicaArguments, args)


def adopt_accelerator(accelerator: Accelerator, strategy: Strategy) -> None:
    _mix_in(_ReplicaAccelerator, accelerator)
    vars(accelerator).update(_strategy=strategy)


def _mix_in(mixin: type, instance: object) -> None:
    """Users have subclasses of their own, and hold the instances, so those change class."""
    kind: type = type(instance)
    instance.__class__ = _mixed(mixin, kind)


@cache
def _mixed(mixin: type, kind: type) -> type:
    return type(kind.__name__, (mixin, kind), {"_plain_class": kind})


class _ReplicaArguments:
    """The batch sizes are the whole batch's, as they are under `DataParallel`."""

    _strategy: Strategy
    _plain_class: type
    accelerator_config: Any
    per_device_train_batch_size: int
    per_device_eval_batch_size: int
    world_size = 1

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """`dataclasses.replace` gives plain arguments, for the next trainer to adopt."""
        return cls._plain_class(*args, **kwargs)

    def __reduce__(self) -> Any:
        """So do copies and pickles: `training_args.bin` must open without Shoal."""
        state = {name: value for name, value in vars(self).items() if name != "_strategy"}
        return object.__new__, (self._plain_class,), state

    @property
    def train_batch_size(self) -> int:
        return self._whole(self.per_device_train_batch_size)

    @property
    def eval_batch_size(self) -> int:
        return self._whole(self.per_device_eval_batch_size)

    def _whole(self, rows: int) -> int:
        if self.accelerator_config.split_batches:
            return rows
        return shares.rows_of_all(rows, self._strategy.num_replicas)

    @property
    def process_index(self) -> int:
        return self._strategy.replica_id

    local_process_index = process_index  # So no other host's first process logs or writes.

    def main_process_first(self, local: bool = True, desc: str = "work") -> Any:
        return _chief_first(self._strategy)


class _ReplicaAccelerator:
    _strategy: Strategy

    @property
    def is_main_process(self) -> bool:
        return self._strategy.is_chief

    is_local_main_process = is_main_process

    def print(self, *values: object, **options: Any) -> None:
        self._strategy.print(*values, **options)

    def wait_for_everyone(self) -> None:
        self._strategy.barrier()

    def main_process_first(self) -> AbstractContextManager[None]:
        return _chief_first(self._strategy)

    local_main_process_first = main_process_first

    def no_sync(self, model: nn.Module) -> AbstractContextManager[None]:
        # Postponing a sharded model's exchange would keep whole gradients on every replica.
        return nullcontext() if is_sharded(model) else self._strategy.no_sync()

    def gather(self, tensor: Any) -> Any:
        """Every replica has the whole batch already, though a large output may still be split."""
        return map_tensors(as_plain, tensor)


@contextmanager
def _chief_first(strategy: Strategy) -> Iterator[None]:
    if not strategy.is_chief:
        strategy.barrier()
    yield
    if strategy.is_chief:
        strategy.barrier()
