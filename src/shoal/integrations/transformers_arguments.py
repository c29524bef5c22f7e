"""Making `TrainingArguments` those of one process with the whole batch.

A `__post_init__` derives settings from the batch size and the number of processes, usually before
there is a trainer. It must see the job as it is, since the trainer may be a stock one. So from this
module's import on, what it was given is noted, and Shoal's trainer *adopts* the arguments: it runs
`__post_init__` again, as one process.
"""

import dataclasses
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from itertools import islice
from traceback import walk_stack
from typing import Any

from accelerate import PartialState
from transformers import TrainingArguments

from shoal.cluster.job import find_job
from shoal.compat.trainer import use_one_device
from shoal.data import shares
from shoal.strategies.strategy import Strategy

Settings = dict[str, Any]
_Number = int | float | None

_BATCH_SIZES = ("per_device_train_batch_size", "per_device_eval_batch_size")
_DROP = "dataloader_drop_last"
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
_TOO_EARLY = (
    "This `{}` was built before Shoal's trainer was imported, so Shoal cannot tell your settings "
    "from those that it derived for one replica's batch. Move the import of `shoal.integrations` "
    "to the top of the script. If the arguments came from a file, build them anew."
)
_COPIED = (
    "`dataclasses.replace` has copied the `dataloader_drop_last=True` that `{}` chose for DDP, so "
    "Shoal cannot tell whether you want a short last batch dropped. Build the arguments anew."
)

_adopters: list[Strategy] = []  # One for each trainer whose `__init__` is running.


@contextmanager
def adopting(given: list[Any], strategy: Strategy) -> Iterator[None]:
    """Adopt the arguments among `given`, and any that are built in this block."""
    for args in given:
        if isinstance(args, TrainingArguments):
            _adopt(args, strategy)
    _adopters.append(strategy)
    try:
        yield
    finally:
        _adopters.pop()


def _adopt(args: Any, strategy: Strategy) -> None:
    for name, reason in _REFUSED.items() if strategy.num_replicas > 1 else ():
        if getattr(args, name, None):
            raise ValueError(f"`{name}` cannot be used with Shoal's `Trainer`. {reason}")
    factor = _devices(args, strategy.num_replicas)
    if not isinstance(args, _ReplicaArguments):
        if type(args).__post_init__ is not TrainingArguments.__post_init__:
            _derive_again(args, strategy, factor)
        args.__class__ = _adopted_class(args.__class__)  # The script holds this very object.
    use_one_device(args, strategy.device)
    vars(args).update(_whole_sizes(vars(args), factor), _strategy=strategy)


def _derive_again(args: Any, strategy: Strategy, factor: int) -> None:
    """Only numbers and flags are taken, and none that has been assigned since it was derived."""
    if "_given" not in vars(args):
        if factor > 1 or args.world_size > 1:
            raise ValueError(_TOO_EARLY.format(type(args).__name__))
        return
    if args._copies_forced_drop:
        raise ValueError(_COPIED.format(type(args).__name__))
    twin = object.__new__(type(args))
    vars(twin).update(args._given | _whole_sizes(args._given, factor), _given=args._given)
    use_one_device(twin, strategy.device)
    twin.__post_init__(*args._init_only)
    numbers: Settings = {
        name: value
        for name, value in vars(twin).items()
        if isinstance(value, _Number) and name in args._derived
        if vars(args).get(name) == args._derived[name]
    }
    sizes = {name: _WholeBatch(numbers.pop(name), factor) for name in _BATCH_SIZES & numbers.keys()}
    numbers = {name: int(n) if isinstance(n, _WholeBatch) else n for name, n in numbers.items()}
    vars(args).update(numbers | sizes, _derived=args._derived | numbers)


def _noting(post_init: Callable[..., None]) -> Callable[..., None]:
    @wraps(post_init)
    def noted(args: Any, *init_only: Any) -> None:
        if "_given" in vars(args):  # A subclass's `__post_init__` is calling its parent's.
            return post_init(args, *init_only)
        given = _per_device(vars(args))
        vars(args).update(given, _given=given, _init_only=init_only)
        args._copies_forced_drop = args.dataloader_drop_last and _replaces_forced_drop()
        try:
            post_init(args, *init_only)
        except ValueError:
            # If it saw one process in a job of several, it has judged only a part of the batch.
            is_alone = vars(args).get("distributed_state") and args.world_size == 1
            if not is_alone or (factor := _devices(args, find_job().size)) == 1:
                raise
            vars(args).update(given | _whole_sizes(given, factor))
            post_init(args, *init_only)
            vars(args).update(_per_device(vars(args)))
        args._derived = {name: n for name, n in vars(args).items() if isinstance(n, _Number)}
        if _adopters:
            _adopt(args, _adopters[-1])

    return noted


def _replaces_forced_drop() -> bool:
    """Whether `dataclasses.replace` is copying arguments that drop rows without being asked to."""
    frames = (frame for frame, _ in islice(walk_stack(sys._getframe()), 6))
    copying = (frame for frame in frames if frame.f_globals is vars(dataclasses))
    values = (value for frame in copying for value in frame.f_locals.values())
    originals = (vars(each) for each in values if isinstance(each, TrainingArguments))
    return any(
        old["_copies_forced_drop"] or old[_DROP] > old["_given"][_DROP]
        for old in originals
        if "_given" in old
    )


def _note_construction(kind: Any) -> None:
    if "__post_init__" in vars(kind):
        kind.__post_init__ = _noting(kind.__post_init__)
    for subclass in kind.__subclasses__():
        _note_construction(subclass)


def _on_new_subclass(kind: Any, /, **options: Any) -> None:
    super(TrainingArguments, kind).__init_subclass__(**options)
    _note_construction(kind)


_note_construction(TrainingArguments)
TrainingArguments.__init_subclass__ = classmethod(_on_new_subclass)  # type: ignore[assignment]


# ---- Batch sizes ----


class _WholeBatch(int):
    """Rows on all `devices` together, as are its multiples and parts. None is multiplied again."""

    devices: int

    def __new__(cls, rows: int, devices: int = 1) -> "_WholeBatch":
        (self := super().__new__(cls, rows)).devices = devices
        return self

    def __mul__(self, n: int) -> Any:
        return _WholeBatch(int(self) * n, self.devices) if type(n) is int else int(self) * n

    __rmul__ = __mul__

    def __floordiv__(self, n: int) -> Any:
        return _WholeBatch(int(self) // n, self.devices) if type(n) is int else int(self) // n

    def __deepcopy__(self, memo: object) -> "_WholeBatch":
        return self

    def __reduce__(self) -> Any:
        return int, (int(self),)


def _devices(args: Any, replicas: int) -> int:
    """How many times the per-device batch the whole one is."""
    return 1 if args.accelerator_config.split_batches else shares.rows_of_all(1, replicas)


def _whole_sizes(settings: Settings, devices: int) -> Settings:
    plain = [name for name in _BATCH_SIZES if type(settings.get(name)) is int]
    return {name: _WholeBatch(settings[name] * devices, devices) for name in plain}


def _per_device(settings: Settings) -> Settings:
    """A copy, with the batch sizes as a user writes them."""
    sizes = {name: n for name in _BATCH_SIZES if isinstance(n := settings.get(name), _WholeBatch)}
    return settings | {name: max(1, int(n) // n.devices) for name, n in sizes.items()}


# ---- Adopted arguments ----


@cache
def _adopted_class(kind: type) -> type:
    return type(kind.__name__, (_ReplicaArguments, kind), {"_plain_class": kind})


class _ReplicaArguments:
    """Batch sizes are read as the whole batch's, but assigned and saved for one device."""

    _strategy: Strategy
    _plain_class: Any
    world_size, process_index, local_process_index = 1, 0, 0  # Seeds are derived from these.

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """`dataclasses.replace` gives plain arguments, for the next trainer to adopt."""
        return cls._plain_class(*args, **kwargs)

    def __reduce__(self) -> Any:
        """So do copies and pickles: `training_args.bin` must open without Shoal."""
        state = {name: value for name, value in vars(self).items() if name != "_strategy"}
        return object.__new__, (self._plain_class,), _per_device(state)

    def to_dict(self) -> Settings:
        return _per_device(self._plain_class.to_dict(self))

    def __setattr__(self, name: str, value: Any) -> None:
        whole = _whole_sizes({name: value}, _devices(self, self._strategy.num_replicas))
        super().__setattr__(name, whole.get(name, value))

    @property
    def should_save(self) -> bool:
        return self._strategy.is_chief

    should_log = should_save

    def main_process_first(self, local: bool = True, desc: str = "work") -> Any:
        return PartialState().main_process_first()
