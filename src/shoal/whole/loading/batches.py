"""Making whole batches of a map-style dataset out of the shares that replicas have loaded."""

import itertools
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from shoal.base.errors import LoadingError, MismatchError, holders, warn_on_chief
from shoal.base.nests import map_leaves
from shoal.data.probe import Habits
from shoal.data.splitting import share_of, share_sizes
from shoal.data.workers import loader_like, unchanged
from shoal.groups.calls import named
from shoal.groups.messages import all_gather_json
from shoal.tensors.devices import on_the_host
from shoal.whole.context import Context
from shoal.whole.loading.order import Order
from shoal.whole.loading.packing import Parcel, UnknownClass
from shoal.whole.loading.reader import (
    SAMPLES,
    UNCOLLATED,
    WHOLE,
    Reader,
    Share,
    Ticket,
    map_columns,
    stays_split,
)
from shoal.whole.split.tensor import SplitTensor

FETCHING = named(
    "fetching a batch from a distributed loader (to do so on one replica, use "
    "`with strategy.alone():`)"
)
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


class Division:
    """Whether a loader's work is divided. Every replica comes to the same answer."""

    def __init__(self, context: Context) -> None:
        self._rank = context.communicator.rank
        self._has_warned = context.communicator.size == 1
        self._thread = threading.current_thread()
        self.is_on = context.communicator.size > 1
        self.habits = Habits()  # The dataset's.

    @property
    def is_in_another_thread(self) -> bool:
        """Whether the loop may be using the group and the global random streams right now."""
        return threading.current_thread() is not self._thread

    def give_up(self, reason: str) -> None:
        self.is_on = False
        self.warn(reason)

    def warn(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn_on_chief(
                f"Every replica loads all of this loader's rows, as {reason}.", self._rank
            )


class Workers:
    """A loader with the plain one's workers, which is given tickets and gives shares."""

    def __init__(self, plain: DataLoader[Any], division: Division, context: Context) -> None:
        rank, size = context.communicator.rank, context.communicator.size
        self.reader = Reader(plain, rank, size, is_watched=division.habits.is_inert)
        self.count = plain.num_workers
        self.pins = plain.pin_memory and torch.cuda.is_available()
        self._plain = plain
        self._tickets = _Tickets()
        self.replace()

    def replace(self, **changes: Any) -> None:
        """Have new workers serve the next `start`, even if the old ones would persist."""
        self._loader = loader_like(
            self._plain,
            self.reader,
            batch_size=None,
            sampler=self._tickets,
            collate_fn=unchanged,
            persistent_workers=self._plain.persistent_workers,
            **changes,
        )

    def start(self, tickets: Iterator[Ticket | None], seed: int) -> Iterator[Share]:
        assert self._loader.generator is not None
        self._loader.generator.manual_seed(seed)
        self._tickets.of_next_pass = tickets
        try:
            with on_the_host():  # It draws the workers' seed from that generator.
                return iter(self._loader)
        finally:
            self._tickets.of_next_pass = iter(())  # Or a pass that is dropped keeps its workers.


class _Tickets:
    of_next_pass: Iterator[Ticket | None]

    def __iter__(self) -> Iterator[Ticket | None]:
        return self.of_next_pass


class Batches:
    """One pass. Like the plain loader's, it can go on after a batch that raised.

    Once another thread has touched it, the pass is *detached*: each replica loads whole batches,
    and exchanges nothing. Other passes over the loader stay divided.
    """

    def __init__(
        self, order: Order, seed: int, workers: Workers, division: Division, context: Context
    ) -> None:
        self._order = order
        self._seed = seed
        self._workers = workers
        self._reader = workers.reader
        self._division = division
        self._context = context
        self._communicator = context.communicator
        self._issued = issued = deque[Ticket]()
        self._detached = detached = threading.Event()

        def tickets(first: int) -> Iterator[Ticket]:
            for number, indices in enumerate(order, first):
                is_whole = detached.is_set() or not division.is_on
                issued.append(Ticket(indices, (seed, number), is_whole, detached.is_set()))
                yield issued[-1]

        self._tickets = tickets(order.taken)
        if division.is_in_another_thread:
            self._detach()
        self._shares = workers.start(self._tickets, seed)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._division.is_in_another_thread and not self._detached.is_set():
            self._detach()
            if not self._workers.count or not all(ticket.is_whole for ticket in self._issued):
                self._reissue()
        batch = self._fetch()
        return map_leaves(_pinned, batch) if self._workers.pins else batch

    def _detach(self) -> None:
        self._detached.set()
        self._division.warn(_OTHER_THREAD)
        habits = self._division.habits
        if habits.draws and not habits.state and not self._workers.count:
            self._workers.replace(num_workers=1, pin_memory=False)  # Its streams are its own.

    def _reissue(self) -> None:
        """Drop the shares that workers have loaded ahead, and have them load those rows whole."""
        again = [ticket._replace(is_whole=True) for ticket in self._issued]
        self._issued.clear()
        self._issued += again
        # Workers take turns, and each batch must go to the one whose state the plain loader uses.
        blanks = [None] * (again[0].seed[1] % self._workers.count if again else 0)
        tickets = itertools.chain(blanks, again, self._tickets)
        self._shares = self._workers.start(tickets, self._seed)
        for _ in blanks:
            next(self._shares)

    def _fetch(self) -> Any:
        try:
            share = next(self._shares)
        except Exception as error:
            if self._issued:  # Otherwise the pass has ended, or the sampler raised everywhere.
                self._compare(self._take(), {"error": f"{type(error).__name__}: {error}"})
            raise
        ticket = self._take()
        everyone = self._tell(ticket, share)
        if changed := [i for i, theirs in enumerate(everyone) if theirs["has_left_state"]]:
            share = self._load_again(ticket, share, changed[0])
            everyone = self._tell(ticket, share)
        if share.form == WHOLE:
            return share.kept
        if share.form == UNCOLLATED:
            return self._reader.collate(ticket, share.kept)
        if refusal := next((theirs["refusal"] for theirs in everyone if theirs["refusal"]), None):
            self._division.give_up(_CANNOT_TRAVEL.format(refusal))
        elif len({theirs["form"] for theirs in everyone}) > 1:
            batch = self._load_whole(
                ticket
            )  # If the rows do not stack, this says so as torch does.
            self._division.give_up(_UNLIKE)
            return batch
        elif everyone:
            join = self._join_samples if share.form == SAMPLES else self._join_columns
            return join(ticket, share, self._exchange(share, everyone))
        return self._load_whole(ticket)

    def _tell(self, ticket: Ticket, share: Share) -> list[dict[str, Any]]:
        outline, data = share.parcel or ("", ())
        mine = {"form": share.form, "refusal": share.refusal, "outline": outline, "size": len(data)}
        everyone = self._compare(ticket, mine | {"has_left_state": share.has_left_state})
        for replica, theirs in enumerate(everyone):
            if "error" in theirs:
                number, cause = ticket.seed[1], theirs["error"]
                raise LoadingError(f"Replica {replica} could not load batch {number}. {cause}")
        return everyone

    def _load_again(self, ticket: Ticket, share: Share, first: int) -> Share:
        """State has shown for the first time, on replica `first` and perhaps on later ones."""
        self._division.habits = Habits(state="some rows")
        self._division.give_up(_LEFT_STATE.format(ticket.seed[1]))
        if not self._workers.count:
            return self._reader.catch_up(ticket, share, first)
        self._issued.appendleft(ticket)
        self._workers.replace()  # This process's dataset is still as the workers' was.
        self._reissue()
        self._issued.popleft()
        return next(self._shares)

    def _take(self) -> Ticket:
        self._order.mark_taken()
        return self._issued.popleft()

    def _compare(self, ticket: Ticket, mine: dict[str, Any]) -> list[dict[str, Any]]:
        """What each replica says of its share; nothing, if this one is alone or detached."""
        is_alone = self._context.scope == "alone" or self._communicator.size == 1
        if is_alone or self._detached.is_set():
            return []
        place = [ticket.seed[1], self._order.last_digest]
        everyone = all_gather_json(self._communicator.group, FETCHING, [place, mine])
        if len(camps := holders([theirs for theirs, _ in everyone])) > 1:
            raise MismatchError(_DIFFERENT_INDICES.format(place[0], " and ".join(camps.values())))
        return [theirs for _, theirs in everyone]

    def _exchange(self, share: Share, everyone: list[dict[str, Any]]) -> list[Parcel]:
        assert share.parcel is not None
        sizes = tuple(theirs["size"] for theirs in everyone)
        data = self._communicator.join(share.parcel.data, 0, sizes, FETCHING.text)
        parts = data.split_with_sizes(sizes)
        return [Parcel(each["outline"], part) for each, part in zip(everyone, parts, strict=True)]

    def _load_whole(self, ticket: Ticket) -> Any:
        return self._reader.collate(ticket, self._reader.load(ticket))

    def _join_samples(self, ticket: Ticket, share: Share, parcels: list[Parcel]) -> Any:
        reader, samples = self._reader, []
        for replica, parcel in enumerate(parcels):
            try:
                samples += reader.packer.unpack(parcel)
            except UnknownClass:  # Packing the same rows here teaches the packer their classes.
                rows = share_of(len(ticket.indices), len(parcels), replica)
                reader.packer.pack(reader.load(ticket, rows))
                samples += reader.packer.unpack(parcel)
        return reader.collate(ticket, samples)

    def _join_columns(self, ticket: Ticket, share: Share, parcels: list[Parcel]) -> Any:
        rows = len(ticket.indices)
        sizes = share_sizes(rows, len(parcels))
        small = zip(*map(self._reader.packer.unpack, parcels), strict=True)

        def join(own: Any) -> Any:
            if stays_split(own, rows):
                return SplitTensor(own, 0, sizes, self._communicator)
            parts = next(small)
            return (
                torch.cat(parts) if isinstance(own, Tensor) else type(own)(itertools.chain(*parts))
            )

        return map_columns(join, share.kept)


def _pinned(leaf: Any) -> Any:
    """The workers' loader has pinned this replica's share, but not what was joined from shares."""
    is_new = hasattr(leaf, "pin_memory") and not isinstance(leaf, SplitTensor)
    return leaf.pin_memory() if is_new else leaf
