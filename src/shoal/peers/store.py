"""The peer store: a replica saves tensors, and the others read them without its help."""

import operator
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, final

import torch
from torch import Tensor

from shoal.base.errors import StoreError
from shoal.base.forks import Creator
from shoal.base.nests import map_tensors
from shoal.base.timeline import timed
from shoal.groups.calls import describe
from shoal.groups.group import Group
from shoal.peers.leases import Leases
from shoal.peers.node import StoreNode
from shoal.peers.snapshots import Part
from shoal.peers.wire import NotYet, Refused, Unreachable


class OwnerLost(StoreError):
    """The replica that was asked is dead."""


@final
class PeerStore:
    """Named, versioned snapshots of tensors. None of its methods is a collective.

    Attributes:
        keep: How many versions of each name are kept: the highest ones.
    """

    def __init__(self, workers: Group, timeout: float, owners: Callable[[], Sequence[int]]) -> None:
        self.keep = 3
        self.timeout = timeout
        self.node = StoreNode(workers, timeout)
        self.leases = Leases()
        self._owners = owners  # The replicas whose code is running.
        self._worker_of = {r: w for w, replicas in enumerate(workers.members) for r in replicas}
        self._creator = Creator()

    @timed("exchange", "publishing to peers")
    def save(self, name: str, tensor: Any, version: int | None = None) -> None:
        """Keep a snapshot of a tensor, or of a container of them. With no `version`, overwrite.

        A save with no version is kept beside those that have one. A forked child may not call this.
        """
        version = self._checked(name, version)
        if self.keep < 1:
            raise ValueError(f"`store.keep` must be at least 1, not {self.keep}.")
        value = tensor.read_value() if hasattr(tensor, "read_value") else tensor
        for replica in self._owners():
            self.node.snapshots.save(replica, name, value, version, self.keep)
        self.node.start_serving()

    def request(
        self,
        replica: int,
        name: str,
        version: int | None = None,
        *,
        shape: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
        wait: float = 0,
    ) -> Any:
        """A copy, on the CPU, of what `replica` saved; with no `version`, of its newest save.

        It waits up to `wait` seconds for a name or version that is not saved yet. Raises
        `StoreError` if there is none, it has another `shape` or `dtype`, or its owner is dead.
        """
        with self.borrow(replica, name, version, wait) as value:
            if shape is not None or dtype is not None:
                _require_form(f"Replica {replica}'s {name!r}", value, shape, dtype)
            return map_tensors(Tensor.clone, value)

    @contextmanager
    def borrow(
        self,
        replica: int,
        name: str,
        version: int | None = None,
        wait: float = 0,
        part: Part = None,
    ) -> Iterator[Any]:
        """The saved value itself, which holds still until the block ends. Do not write to it."""
        version = self._checked(name, version)
        if (worker := self._worker_of.get(replica)) is None:
            raise ValueError(
                f"`replica` must be from 0 to {len(self._worker_of) - 1}, not {replica}."
            )
        what = repr(name) + ("" if version is None else f" version {version}")
        problem = f"Replica {replica} cannot give {what}"
        start = time.monotonic()
        with ExitStack() as stack:
            while True:
                try:
                    value = self.node.find(stack, worker, (replica, name, version), part)
                    break
                except Refused as error:
                    waited = time.monotonic() - start
                    if not isinstance(error, NotYet) or waited >= wait:
                        raise StoreError(f"{problem}: {error}.") from None
                    time.sleep(min(0.05, 0.001 + waited / 10))
                except Unreachable as error:
                    raise OwnerLost(f"{problem}: it {error} (dead).") from None
            yield value

    def lease(self, name: str, holder: object) -> None:
        """Have `leases.release_unheld` discard `name` once all have dropped their `holder`."""
        self.leases.add(name, holder, partial(self.node.discard, name))

    def _checked(self, name: object, version: Any) -> int | None:
        """The version as an int: it may be given as a tensor or a variable."""
        self._creator.require("the peer store")
        if self.node.is_closed:
            raise RuntimeError("The strategy is closed, and its store with it. Create a new one.")
        if not isinstance(name, str):
            raise TypeError(f"A name in the store is a string, such as 'weights', not {name!r}.")
        try:
            return None if version is None else operator.index(version)
        except TypeError:
            raise TypeError(
                f"A version is a whole number, such as the step, not {version!r}."
            ) from None


def _require_form(what: str, value: Any, shape: Sequence[int] | None, dtype: Any) -> None:
    if not isinstance(value, Tensor):
        raise StoreError(f"{what} is not one tensor, with one shape.")
    found = describe(value.dtype, value.shape)
    expected = describe(dtype or value.dtype, value.shape if shape is None else shape)
    if found != expected:
        raise StoreError(f"{what} has another shape or dtype: it is {found}, not {expected}.")
