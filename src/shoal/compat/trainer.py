"""The private names behind the devices of Transformers' `TrainingArguments`."""

import inspect
from functools import cached_property
from typing import Any

import torch

from shoal.base.errors import ShoalError

SET_UP_DEVICES = "_setup_devices"  # A cached property, which gives the device.


def require_private_names() -> None:
    """Python would let this file set a name that nothing reads any more."""
    from accelerate import PartialState, state
    from transformers import Trainer, TrainingArguments

    counter: Any = TrainingArguments.n_gpu
    present = {
        SET_UP_DEVICES: isinstance(vars(TrainingArguments).get(SET_UP_DEVICES), cached_property),
        "_n_gpu": "_n_gpu" in counter.fget.__code__.co_names,
        "_internal_call": "_internal_call" in inspect.signature(Trainer.save_model).parameters,
        "_shared_state": hasattr(PartialState, "_shared_state"),
        "_reset_state": hasattr(state.AcceleratorState, "_reset_state"),
    }
    if absent := [name for name, is_present in present.items() if not is_present]:
        raise ShoalError(
            f"Shoal needs `{'`, `'.join(absent)}`, which this Transformers or Accelerate has "
            'removed or changed. Upgrade Shoal, or run `pip install "transformers==5.27.*" '
            '"accelerate==1.16.*"`.'
        )


def use_one_device(args: Any, device: torch.device) -> None:
    """Make `args`, and Accelerate's global state, describe one process with one device."""
    from accelerate import DistributedType, PartialState

    device = torch.device("cpu") if args.use_cpu else device
    if device.type == "cuda":
        torch.cuda.set_device(device)  # Building `args` may have chosen the first GPU.
    # All instances share one dict. Filling it keeps the next from reading the launcher's variables.
    state = PartialState.__new__(PartialState)
    state.__dict__ = PartialState._shared_state
    vars(state).setdefault("debug", False)
    vars(state).update(distributed_type=DistributedType.NO, backend=None, _cpu=args.use_cpu)
    vars(state).update(device=device, num_processes=1, process_index=0, local_process_index=0)
    vars(args).update(distributed_state=state, _setup_devices=device)
    vars(args).update(_n_gpu=int(device.type == "cuda"))


def setting_up(device: torch.device) -> Any:
    """A stand-in for `SET_UP_DEVICES`, by which one process takes GPU 0 and counts all others."""
    from accelerate import state

    def set_up(args: Any) -> Any:
        if not (args.accelerator_config or {}).pop("use_configured_state", False):
            state.AcceleratorState._reset_state(reset_partial_state=True)  # As the stock code does.
        use_one_device(args, device)
        return args.device

    (stand_in := cached_property(set_up)).__set_name__(object, SET_UP_DEVICES)
    return stand_in
