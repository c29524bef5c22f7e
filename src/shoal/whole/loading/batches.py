"""Making whole batches of a map-style dataset out of the shares that replicas have loaded."""

import threading
from collections import deque
from collections.abc import Generator, Iterator
from itertools import chain
from typing import Any, final

import torch
from torch import Tensor

from shoal.base.errors import LoadingError, MismatchError, holders
from shoal.base.nests import map_leaves
from shoal.data.position import Cursor
from shoal.data.probe import Habits
from shoal.data.replay import Order
from shoal.data.splitting import share_of, share_sizes
from shoal.data.workers import Ticket, Workers
from shoal.groups.messages import all_gather_json
from shoal.tensors.digests import digest
from shoal.whole.loading.division import FETCHING, DividedLoading
from shoal.whole.loading.packing import UnknownClass
from shoal.whole.loading.reader import SAMPLES, UNCOLLATED, WHOLE, Share, map_columns, stays_split
from shoal.whole.split.tensor import SplitTensor

_DIFFERENT_INDICES = (
    "Replicas drew different rows for batch {}: {} disagree. Every replica must have the same "
    "sampler, seeded alike and not by `replica_id`, and take the same batches from it."
)
_CANNOT_TRAVEL = (
    "its samples hold {}, which cannot be sent between replicas. Have `__getitem__` return "
    "tensors, arrays, numbers and strings, in tuples, lists, dicts or dataclasses"
)
_UNLIKE = (
    "its samples differ in their keys, dtypes or shapes. Have `__getitem__` return the same for "
    "every row, or give the loader a `collate_fn`"
)
_LEFT_STATE = (
    "its dataset changed while batch {} was loaded, so `__getitem__` keeps state. To divide the "
    "loading, make an item depend only on its index and on what the loop sets"
)
_OTHER_THREAD = (
    "another thread takes its batches, and only the thread that distributed it can exchange rows. "
    "To load ahead, give the loader `num_workers` in place of the thread"
)
_WORKER_FAILED = "RuntimeError: DataLoader "  # It died or timed out, as this process might.


@final
class Batches(Iterator[Any]):
    """One pass. Like the plain loader's, it can go on after a batch that raised.

    Once another thread has touched it, the pass is *detached*: each replica loads whole batches,
    and exchanges nothing. Other passes over the loader stay divided.
    """

    def __init__(
        self, order: Order, cursor: Cursor, workers: Workers, division: DividedLoading
    ) -> None:
        streams, plain = order.draws.start, workers.plain
        seed = digest([streams.get(".generator", streams["torch"]), cursor.start.passes]) >> 1
        self._cursor, self._seed = cursor, seed
        self._workers, self._worker_count = workers, plain.num_workers
        self._reader = workers.load
        self._pins = plain.pin_memory and torch.cuda.is_available()
        self._division = division
        self._communicator = division.context.communicator
        self._issued = issued = deque[Ticket]()
        self._detached = detached = threading.Event()

        # It must not hold `self`, whose end stops the workers.
        def tickets() -> Generator[Ticket, None, None]:
            for number, (indices, mark) in enumerate(order, cursor.start.batches):
                is_whole = detached.is_set() or not division.is_on
                issued.append(Ticket(indices, (seed, number), mark, is_whole, detached.is_set()))
                yield issued[-1]

        self._tickets = tickets()
        if division.is_in_another_thread:
            self._detach()
        self._shares = workers.start(self._tickets, seed)

    def __next__(self) -> Any:
        if self._division.is_in_another_thread and not self._detached.is_set():
            self._detach()
            if not self._worker_count or not all(ticket.is_whole for ticket in self._issued):
                self._reissue(*self._issued)
        batch = self._fetch()
        return map_leaves(_pinned, batch) if self._pins else batch

    def __del__(self) -> None:
        self._tickets.close()  # Workers that persist would hold on to the sampler's pass.

    def _detach(self) -> None:
        self._detached.set()
        self._division.warn(_OTHER_THREAD)
        habits = self._division.habits
        if habits.draws and not habits.state and not self._worker_count:
            self._workers.replace(num_workers=1, pin_memory=False)  # Its streams are its own.

    def _reissue(self, *tickets: Ticket) -> None:
        """Drop the shares that workers have loaded ahead, and have them load these rows whole."""
        again = [ticket._replace(is_whole=True) for ticket in tickets]
        # Workers take turns, and each batch must go to the one whose state the plain loader uses.
        blanks = [None] * (again[0].key[-1] % self._worker_count if again else 0)
        self._shares = self._workers.start(chain(blanks, again, self._tickets), self._seed)
        for _ in blanks:
            next(self._shares)

    def _fetch(self) -> Any:
        try:
            share = next(self._shares)
        except Exception as error:
            if self._issued:  # Otherwise the pass has ended, or the sampler raised everywhere.
                self._tell(self._take(), Share(error=f"{type(error).__name__}: {error}"))
            raise
        ticket, reader = self._take(), self._reader
        everyone = self._tell(ticket, share)
        if changed := [rank for rank, theirs in enumerate(everyone) if theirs.has_left_state]:
            share = self._load_again(ticket, share, changed[0])
            everyone = self._tell(ticket, share)
        if share.form in (WHOLE, UNCOLLATED):
            return share.kept if share.form == WHOLE else reader.collate(ticket, share.kept)
        refusal = next((theirs.refusal for theirs in everyone if theirs.refusal), None)
        if not refusal and len({theirs.form for theirs in everyone}) == 1:
            return self._join(ticket, share, everyone)
        # If the rows do not stack, this says so as torch does.
        batch = reader.collate(ticket, reader.load(ticket))
        if everyone:
            self._division.give_up(_CANNOT_TRAVEL.format(refusal) if refusal else _UNLIKE)
        return batch

    def _take(self) -> Ticket:
        ticket = self._issued.popleft()
        self._cursor.position = self._cursor.position.next_batch(ticket.mark)
        return ticket

    def _tell(self, ticket: Ticket, share: Share) -> list[Share]:
        """What each replica says of its share; nothing, if this one is alone or detached."""
        is_alone = self._division.context.scope == "alone" or self._communicator.size == 1
        if is_alone or self._detached.is_set():
            return []
        number, group = ticket.key[-1], self._communicator.group
        told = all_gather_json(group, FETCHING, [[number, ticket.mark], share[:-2]])
        if len(camps := holders([place for place, _ in told])) > 1:
            raise MismatchError(_DIFFERENT_INDICES.format(number, " and ".join(camps.values())))
        everyone = [Share(*theirs) for _, theirs in told]
        errors = ((replica, each.error) for replica, each in enumerate(everyone) if each.error)
        replica, error = next(errors, (0, None))
        if error and error != share.error:
            self._fail_alike(ticket, error)
            if not share.error:
                raise LoadingError(f"Replica {replica} could not load batch {number}. {error}")
        return everyone

    def _fail_alike(self, ticket: Ticket, theirs: str) -> None:
        """Raise the dataset's own exception, if the rows fail here as on another replica."""
        if ticket.is_whole or theirs.startswith(_WORKER_FAILED):
            return
        try:
            self._reader.collate(ticket, self._reader.load(ticket))
        except Exception as error:
            # Another kind may only mean that this process is not set up as a worker is.
            if type(error).__name__ == theirs.partition(":")[0]:
                raise

    def _load_again(self, ticket: Ticket, share: Share, first: int) -> Any:
        """State has shown for the first time, on replica `first` and perhaps on later ones."""
        self._division.habits = Habits(state="some rows")
        self._division.give_up(_LEFT_STATE.format(ticket.key[-1]))
        if not self._worker_count:
            return self._reader.catch_up(ticket, share, first)
        self._workers.replace()  # This process's dataset is still as the workers' was.
        self._reissue(ticket, *self._issued)
        return next(self._shares)

    def _join(self, ticket: Ticket, share: Share, everyone: list[Share]) -> Any:
        reader, rows, replicas = self._reader, len(ticket.indices), len(everyone)
        sizes = tuple(theirs.size for theirs in everyone)
        data = self._communicator.join(share.data, 0, sizes, FETCHING.text).split_with_sizes(sizes)

        def unpack(replica: int) -> Any:
            try:
                return reader.packer.unpack(everyone[replica].outline, data[replica])
            except UnknownClass:  # Packing the same rows here teaches the packer their classes.
                reader.packer.pack(reader.load(ticket, share_of(rows, replicas, replica)))
                return reader.packer.unpack(everyone[replica].outline, data[replica])

        def join_column(own: Any) -> Any:
            if stays_split(own, rows):
                return SplitTensor(own, 0, share_sizes(rows, replicas), self._communicator)
            parts = next(small_columns)
            return torch.cat(parts) if isinstance(own, Tensor) else type(own)(chain(*parts))

        sent = [*map(unpack, range(replicas))]
        if share.form == SAMPLES:
            return reader.collate(ticket, [*chain(*sent)])
        small_columns = zip(*sent, strict=True)
        return map_columns(join_column, share.kept)


def _pinned(leaf: Any) -> Any:
    """The workers' loader has pinned this replica's share, but not what was joined from shares."""
    is_new = hasattr(leaf, "pin_memory") and not isinstance(leaf, SplitTensor)
    return leaf.pin_memory() if is_new else leaf
