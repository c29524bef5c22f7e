"""The interface of one named thing in a checkpoint."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from torch import Tensor

from shoal.base.compat_sharding import require_whole_tensors
from shoal.base.nests import map_tensors
from shoal.groups.calls import describe
from shoal.strategies.local import LocalReplicas

About = dict[str, Any]


class Entry(ABC):
    """A named thing of which each replica has a state. Lists go by this process's replicas."""

    kind: ClassVar[str]

    def __init__(self, name: str, thing: Any, local: LocalReplicas) -> None:
        self.name = name
        self.thing = thing
        self.local = local

    @abstractmethod
    def states(self) -> list[Any]: ...

    @abstractmethod
    def load(self, states: Sequence[Any]) -> None:
        """Every process calls this. It keeps no tensor that it was given."""

    def require_whole(self) -> None:
        """Raise `ShoalError` if it is sharded. Shards inside a state are left to `Record`."""
        if isinstance(self.thing, Tensor):
            require_whole_tensors([(self.name, self.thing)], "What the Checkpointer was given")

    def about(self) -> About:
        """What to store beside the states, so that `misfits` can judge them."""
        return {}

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


def unshared(state: Any) -> Any:
    """A copy. Replicas may be given the same state, and its tensors may be a file's pages."""
    return copy.deepcopy(map_tensors(Tensor.detach, state))
