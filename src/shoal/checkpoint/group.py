"""The processes that save together: all of a job's, or under `--max-lost` those still alive."""

import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, final

import torch
from torch import Tensor

from shoal.algorithms.replica import Replica
from shoal.base.errors import CheckpointError, FolderTakenError
from shoal.base.nests import map_tensors
from shoal.checkpoint.entries import Entry
from shoal.checkpoint.entries.prepared import ModelEntry
from shoal.groups.calls import named
from shoal.groups.group import Group
from shoal.groups.messages import all_gather_json, broadcast_value
from shoal.strategies.local import LocalReplicas

T = TypeVar("T")

_CALL = named("Checkpointer")


class CheckpointGroup:
    """Every process calls the same methods in the same order."""

    round_bytes = 16 << 20  # The most that one `exchange` is given, or that is ever gathered.

    def __init__(self, workers: Group) -> None:
        self.rank = workers.rank
        self.members = workers.members
        self._workers, on_nccl = workers, workers.on_nccl
        # Where `exchange` is quickest. A job on GPUs carries the CPU's tensors by TCP.
        self.device = torch.device(f"cuda:{torch.cuda.current_device()}" if on_nccl else "cpu")

    def all_gather(self, value: Any, call: str) -> dict[int, Any]:
        """Each process's value, which JSON can hold."""
        return dict(enumerate(all_gather_json(self._workers, named(call), value)))

    def broadcast(self, value: Any, root: int) -> Any:
        """The value of `root`, which may hold tensors; None if it has died."""
        if self._workers.size == 1:
            return value
        value = map_tensors(Tensor.cpu, value) if self.rank == root else None
        return broadcast_value(self._workers, _CALL, value, root, torch.device("cpu"))

    def exchange(self, buffers: Sequence[Tensor], roots: Sequence[int]) -> None:
        """Fill each buffer with its root's. Unlike the other calls, this needs every process."""
        if buffers:
            self._workers.broadcast_many(_CALL, buffers, roots)

    def settle(self) -> None:
        """Raise unless every `exchange` has delivered. An aborted one leaves garbage on a GPU."""
        self._workers.settle()

    def results_of_all(self, work: Callable[[], Any], call: str) -> dict[int, Any]:
        """Each process's `work()`. If it raises `CheckpointError` anywhere, it does everywhere."""
        try:
            mine = [None, work()]
        except CheckpointError as error:
            mine = [str(error), isinstance(error, FolderTakenError)]
        gathered = self.all_gather(mine, call)
        for failure, is_taken in gathered.values():
            if failure is not None:
                raise (FolderTakenError if is_taken else CheckpointError)(failure)
        return {rank: result for rank, (_, result) in gathered.items()}

    def run_on_all(self, work: Callable[[], T], call: str) -> T:
        """Likewise, but the result stays here."""
        results: list[T] = []
        self.results_of_all(lambda: results.append(work()), call)
        return results[0]


@final
class SurvivorGroup(CheckpointGroup):
    """A collective would wait for the dead, so this goes through the peer store and the chief."""

    def __init__(self, workers: Group, replica: Replica, name: str) -> None:
        super().__init__(workers)
        self._store = replica.store
        self._survivors = replica.survivors
        self._name = name
        self._turns = itertools.count()

    def all_gather(self, value: Any, call: str) -> dict[int, Any]:
        name, turn = f"{self._name}/values", next(self._turns)
        if turn == 0:
            self._store.lease(name, self)
            self._store.lease(self._name, self)
        if self.rank != 0:
            self._store.save(name, json.dumps(value), turn)
            return dict(json.loads(self._fetch(0, name, turn)))
        gathered = {rank: self._fetch(rank, name, turn) for rank in range(1, len(self.members))}
        values = {0: value} | {rank: json.loads(text) for rank, text in gathered.items() if text}
        self._store.save(name, json.dumps(list(values.items())), turn)
        return values

    def broadcast(self, value: Any, root: int) -> Any:
        if self.rank == root:
            self._store.save(self._name, value)
        self.all_gather(None, "it is there")
        value = value if self.rank == root else self._fetch(root, self._name, None)
        self.all_gather(None, "all have read it")
        return value

    def _fetch(self, rank: int, name: str, version: int | None) -> Any:
        owner, store = self.members[rank][0], self._store
        if owner in self._survivors.peers:
            with self._survivors.tolerating(owner):
                return store.request(owner, name, version, wait=store.timeout)
        return None


@final
class Team:
    """Which group one checkpointer saves with. `key` is its own, in the job's stores."""

    def __init__(self, local: LocalReplicas, entries: Sequence[Entry], key: str) -> None:
        self.local, self.key = local, key
        self.everyone = CheckpointGroup(local.workers)
        self._survivors = SurvivorGroup(local.workers, local.replicas[0], key)
        self._entries = entries
        self._paces: set[bool] = set()  # Whether each of its prepared models is asynchronous.

    @property
    def is_independent(self) -> bool:
        """Whether replicas go at their own pace: by its models, or failing those the one in use."""
        if not self._paces:
            models = [entry for entry in self._entries if isinstance(entry, ModelEntry)]
            self._paces = {r.is_asynchronous for m in models for r in m.records(0).values()}
        paces = self._paces or {self.local.replicas[0].is_asynchronous}
        return any(paces) and len(self.everyone.members) > 1

    @property
    def group(self) -> CheckpointGroup:
        may_lose = self.is_independent and self.local.replicas[0].survivors.max_lost
        return self._survivors if may_lose else self.everyone
