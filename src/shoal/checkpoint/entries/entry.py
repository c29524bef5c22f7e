"""The interface of one named thing in a checkpoint."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from shoal.base.errors import CheckpointError
from shoal.base.nests import map_tensors
from shoal.base.refusals import refuse
from shoal.compat.sharding import is_shard, require_whole_tensors
from shoal.groups.calls import describe
from shoal.strategies.local import LocalReplicas

About = dict[str, Any]


class Frozen(NamedTuple):
    """States from which a job would go on just as from an entry's own at some moment."""

    states: Callable[[], list[Any]]
    fingerprint: int = 0  # Processes that agree on it have the same states.
    nbytes: int = 0
    weights: Sequence[Tensor] = ()  # Live ones that `states` will read. They must not change first.
    packed: bytes = b""  # The states, for other processes. `Entry.unpack` reads them.


class Entry(ABC):
    """A named thing of which each replica has a state. Lists go by this process's replicas."""

    kind: ClassVar[str]
    is_optional = False  # If so, nobody named it, and a checkpoint may lack it.

    def __init__(self, name: str, thing: Any, local: LocalReplicas) -> None:
        self.name = name
        self.thing = thing
        self.local = local

    @abstractmethod
    def states(self) -> list[Any]: ...

    def states_to_note(self) -> list[Any]:
        """`states`, perhaps found more quickly. This is called after every step."""
        return self.states()

    def freeze(self, copies_weights: bool) -> Frozen | None:
        """In place of a copy of `states_to_note`, for a kind that has a quicker way."""
        return None

    def unpack(self, packed: bytes) -> list[Any]:
        """The states that `freeze` packed in another process."""
        raise NotImplementedError

    @abstractmethod
    def load(self, states: Sequence[Any]) -> None:
        """Every process calls this. Of the tensors that it is given, it may keep only shards."""

    def refuse_foreign_shards(self) -> None:
        """Raise `ShoalError` unless Shoal made its shards. `Record` checks those in a state."""
        if isinstance(self.thing, Tensor):
            named = [(self.name, self.thing)]
            require_whole_tensors(named, "What the Checkpointer was given")

    def shards(self) -> dict[str, Tensor]:
        """Those that it has now, by the key of the saved state that goes with each."""
        return {key: tensor for key, tensor in self._tensors().items() if is_shard(tensor)}

    def keys_to_shard(self, saved: Mapping[str, Tensor], sharded: Collection[str]) -> list[str]:
        """Which of a checkpoint's tensors, by key, it takes as shards. `sharded` were so saved.

        Each comes back as this holds it now; or, if this has yet to make it, as it was saved.
        """
        own = self._tensors()
        return [
            key
            for key, tensor in saved.items()
            if key.partition("/")[0] == self.name and tensor.ndim > 0
            if (is_shard(own[key]) if key in own else key in sharded)
        ]

    def _tensors(self) -> dict[str, Tensor]:
        """By key. A kind that may hold shards gives its own."""
        return {}

    def about(self) -> About:
        """What to store beside the states, so that `misfits` can judge them."""
        return {}

    def form(self) -> object:
        """What `about` rests on that a loop may change. This is called after every step."""
        return None

    def has_same_data(self, about: About) -> bool:
        """Whether this can show that the script has built the same data as the one that saved."""
        return False

    def misfits(self, about: About, state: Any) -> Iterator[str]:
        """The reasons why this could not load the state."""
        return iter(())

    def resize(self, states: list[Any], size: int) -> list[Any]:
        """A state for each of `size` replicas that are not the ones that were saved."""
        return states[:1] * size


def tensor_misfits(what: str, saved: Any, own: Tensor) -> Iterator[str]:
    then = describe(saved.dtype, saved.shape) if isinstance(saved, Tensor) else "no tensor"
    if then != (now := describe(own.dtype, own.shape)):
        yield f"{what} is {then} in the checkpoint, and {now} here"


def refuse_differing(what: str, replicas: int) -> None:
    message = (
        f"{what} differed between the {replicas} replicas that saved it, and at another size all "
        "would get replica 0's. Resume at that size, or keep a total in a sync-on-read variable."
    )
    refuse("lost_state", message, CheckpointError)


def unshared(state: Any) -> Any:
    """A copy. Replicas may be given the same state, and its tensors may be a file's pages."""
    return copy.deepcopy(map_tensors(Tensor.detach, state))
