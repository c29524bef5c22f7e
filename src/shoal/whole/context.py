"""What a replica's distributed models share: whether running code sees all rows or its own."""

import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from shoal.algorithms.replica import Replica
from shoal.base.errors import ShoalError
from shoal.base.forks import Creator
from shoal.compat.sharding import is_sharded
from shoal.groups.calls import Call
from shoal.groups.messages import broadcast_value
from shoal.state.streams import State, Streams
from shoal.step.gradients import GradientTable
from shoal.whole.loop import WholeBatchLoop
from shoal.whole.plan import Plan
from shoal.whole.split.communicator import Communicator

# What the running code has in its tensors.
Scope = Literal["whole batch", "all opened", "own rows", "trial", "alone"]

_ALONE = (
    "Inside `strategy.alone()` this tensor cannot be read, since other replicas hold some of its "
    "rows. Call the model inside the block, on plain tensors; or on every replica first make a "
    "plain copy, with `torch.tensor(tensor.numpy(force=True))`."
)
_APART = "Code under `if accelerator.is_main_process:` or `main_process_first()` counts as alone."


class NamedModule(NamedTuple):
    name: str  # As messages give it: "the model" or "`encoder.0`".
    module: nn.Module


class Context:
    def __init__(self, replica: Replica) -> None:
        self.replica = replica
        self.loop = WholeBatchLoop(replica.group, replica.step.samples)
        self.communicator = Communicator(replica.group, replica.step.samples)
        self.models = weakref.WeakSet[GradientTable]()  # Each distributed one, by its table.
        self.scope: Scope = "whole batch"
        self.own_share = 1.0  # Of the rows, in the scope of its own rows.
        self.opened: list[tuple[NamedModule, Plan]] = []  # Those running, the outermost first.
        self.form: Hashable = None  # That of the latest call's root.
        self.compiler: Any = None  # That of the outermost call, if it came from compiled code.
        self.batches: dict[Hashable, Any] = {}  # The ragged ones that have been read in that call.
        self.was_alone = False  # Since replicas last compared their models.
        self.creator = Creator()
        self.files = ExitStack()  # Closing it ends the watch on files.
        self.journal: Any = None  # That of `files/`, once they are watched.
        self.patches = ExitStack()  # Closing it shows other libraries the job again.
        self.shows_one_process = False
        # Whether the running code is this replica's alone, unannounced: see `libraries/guards.py`.
        self.is_apart: Callable[[], bool] = lambda: False
        self.has_guards = False  # Whether a library has told the script who the chief is.
        self._alone_stream: tuple[State, State] | None = None

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Models run undivided, and random draws leave the shared streams as they are."""
        if self.scope != "whole batch":
            yield
            return
        streams = Streams.of_process([self.replica.device])
        with streams.set_aside() as shared, self._undivided():
            if self._alone_stream is not None and self._alone_stream[0] == shared:
                streams.set_state(self._alone_stream[1])  # Or it would repeat its draws.
            try:
                yield
            finally:
                self._alone_stream = shared, streams.get_state()

    def run_apart(self, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Make a call that `is_apart`. Its draws count, as they would in one process."""
        try:
            with self._undivided():
                return call(*args, **kwargs)
        except ShoalError as error:
            error.add_note(_APART)
            raise

    @contextmanager
    def _undivided(self) -> Iterator[None]:
        self.scope, self.was_alone, self.replica.step.is_paused = "alone", True, True
        self.communicator.shared.refusal = _ALONE
        try:
            yield
        finally:
            self.scope, self.replica.step.is_paused = "whole batch", False
            self.communicator.shared.refusal = None

    def take_chiefs_streams(self, call: Call) -> None:
        """Every replica calls this. Only the chief has made all the draws of one process."""
        group, device = self.replica.group, self.replica.device
        streams = Streams.of_process([device])
        streams.set_state(broadcast_value(group, call, streams.get_state(), 0, device))

    def is_averaged(self, leaf: Tensor) -> bool:
        """Whether the step averages its gradient."""
        return is_sharded(leaf) or any(id(leaf) in table.row_of for table in self.models)
