"""Which weights apply to a backward, or to a mean.

Replicas hold different numbers of rows, so a gradient is only right when it is weighted by the
batch that it came from. The user's loop does not say which that is. The ledger works it out from
what was fetched, what entered a model and what was given to `weigh`, and raises rather than guess.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NoReturn

import torch

from shoal.base.errors import ShoalError
from shoal.data.shares import Place, Shares

# Shares by their proportions: batches that are split alike need not be told apart.
Candidates = dict[tuple[float, ...], Shares]


@dataclass(eq=False)
class Pass:
    """One iteration over a dataset. Batches from `oldest` to the latest may be waiting for use."""

    dataset: int
    oldest: int
    latest: Place | None = None
    used: bool = False  # Since the latest fetch.
    evaluating: bool = False
    _last_of_each: Candidates = field(default_factory=dict)

    def add(self, shares: Shares) -> None:
        self.move_on()
        self.latest = shares.place
        self.evaluating = not torch.is_grad_enabled()
        self._last_of_each[shares.factors] = shares

    def move_on(self) -> None:
        self.oldest += self.used
        self.used = False

    def waiting(self) -> list[Shares]:
        return [s for s in self._last_of_each.values() if s.place and s.place.batch >= self.oldest]


@dataclass(eq=False)
class Statement:
    """A call of `weigh` that no backward has used yet."""

    shares: Shares
    for_evaluation: bool
    read: bool = False  # By `mean`.

    @property
    def is_done(self) -> bool:
        """Whether it ends with its batch, rather than wait for a backward."""
        return self.read or self.for_evaluation


class Ledger:
    """One replica's record. Replicas that run the same loop reach the same conclusions."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.has_no_rows = False  # In the latest batch.
        self.has_declined = False  # By `weigh(0)`, for the coming backward.
        self.is_sitting_out = False  # Of the latest forward, whose rows must not count.
        self.input_rows = 0  # Of the first tensor that went into the latest forward.
        self._has_split_unevenly = False
        self.is_independent = False  # Under an asynchronous algorithm: nothing may wait for others.
        self.lost: set[int] = set()  # Replicas that have died.
        self.is_accumulating = False  # A backward has come since the last step.
        self.has_trained_on_a_pass = False
        self._equal = Shares((1,) * size)
        self._open: list[Pass] = []  # The most recently fetched from is last.
        self._unused: dict[int, list[Shares]] = {}  # Fetched ahead, in passes that have closed.
        self._entered: Candidates = {}  # Went into a model in grad mode.
        self._reached: Candidates = {}  # Autograd has come back to that model's output.
        self._statements: dict[Pass | None, Statement] = {}
        self._spent: Shares | None = None  # What an earlier backward on this batch was weighed by.
        self._batch: Shares | None = None  # The latest to be fetched or to enter a model.
        self._current: Shares | None = None  # What `mean` goes by.

    @property
    def in_pass(self) -> bool:
        return bool(self._open)

    @property
    def places(self) -> tuple[Place, ...]:
        """How far each open pass has got."""
        return tuple([each.latest for each in self._open if each.latest])

    @property
    def whereabouts(self) -> str:
        return f", on {' and '.join(map(str, self.places))}" if self.places else ""

    # ---- What happens in the loop ----

    def fetched(self, origin: Pass, shares: Shares) -> None:
        if origin in self._open:
            self._open.remove(origin)
        for other in self._open:  # An iterator that was only peeked at may stay open for ever.
            other.evaluating |= other.dataset == origin.dataset
        self._open.append(origin)
        origin.add(shares)
        self._has_split_unevenly |= not shares.is_even
        self.has_no_rows = not shares.parts[self.rank]
        self.is_sitting_out = False
        self._batch = self._current = shares
        self._spent = None
        self._entered = _not_from(origin, self._entered)
        for scope in (origin, None):
            if scope in self._statements and self._statements[scope].is_done:
                self._withdraw(scope)

    def closed(self, origin: Pass) -> None:
        if origin not in self._open:
            return
        self._open.remove(origin)
        origin.move_on()
        self._unused[origin.dataset] = [] if origin.evaluating else origin.waiting()
        self._entered = _not_from(origin, self._entered)
        self._reached = _not_from(origin, self._reached)
        self.has_no_rows = False
        if origin in self._statements and self._statements[origin].is_done:
            self._withdraw(origin)
        if self._open:
            self._current = None

    def weighed(self, shares: Shares) -> None:
        scope = self._open[-1] if self._open else None
        self._statements.pop(scope, None)
        self._statements[scope] = Statement(shares, not torch.is_grad_enabled())
        self.has_declined = not shares.parts[self.rank]
        self._current = shares

    def entered(self, batches: list[Shares]) -> None:
        """A model was called on these batches, or on tensors that are none."""
        training = torch.is_grad_enabled()
        for shares in batches:
            if training:
                self._entered[shares.factors] = shares
            for each in self._open:
                if shares.place and each.latest and shares.place[:2] == each.latest[:2]:
                    each.oldest = max(each.oldest, min(shares.place.batch, each.latest.batch))
                    each.used, each.evaluating = True, not training
        if not batches and self._open:
            self._open[-1].used = not training  # In training, only a backward uses a batch up.

        if batches and batches[0] is not self._batch:
            self._batch, self._spent = batches[0], None
        elif self._current is not self._batch and (batches or self._open):
            return  # Still the batch that `weigh` spoke of.
        statement = self._statement()
        if statement is None or statement.read:
            self._current = batches[0] if batches else None

    def reached(self, batches: list[Shares]) -> None:
        for shares in batches:
            self._reached[shares.factors] = shares

    def settled(self, shares: Shares) -> None:
        """Gradients were weighted by `shares`; the next backward starts afresh."""
        known_batch = self._reached or self._entered or self._open
        self._spent = shares if self._statements and known_batch else None
        self._current = shares
        self._entered, self._reached, self._statements = {}, {}, {}
        self.has_declined, self.is_accumulating = False, True
        for each in self._open:
            each.used = True

    def stepped(self) -> None:
        self._reached, self._statements, self.has_declined = {}, {}, False
        self.is_accumulating = False
        for each in self._open:
            each.used = True
            self.has_trained_on_a_pass = True

    def start_afresh(self) -> None:
        self.stepped()
        self._entered, self._spent = {}, None

    # ---- What follows from it ----

    def for_backward(self) -> Shares:
        if self._statements and (statement := self._statement()):
            return statement.shares
        known = self._reached or self._entered
        if known:
            shares = self._only(known.values())
        elif self._open or self._unused:
            shares = self._only(self._waiting(self._training_passes()))
        else:
            shares = self._equal
        if self._spent is not None and self._spent.factors != shares.factors:
            raise ShoalError(
                f"An earlier backward on this batch was weighed {self._spent}; by rows this one "
                f"would count {shares}. Call `strategy.weigh(count)` before each backward."
            )
        return shares

    def for_gradients_set_by_hand(self) -> Shares:
        if self._current is None or self._statements or self._reached or self._entered:
            return self.for_backward()
        return self._current

    def for_mean(self) -> Shares:
        for scope, statement in list(self._statements.items()):
            if statement.shares is self._current:
                statement.read = True
                if statement.for_evaluation and scope is None:
                    self._withdraw(scope)
        return self._current or self._only(self._waiting(self._open[-1:]))

    def is_default(self, shares: Shares) -> bool:
        """Whether these are equal only because nothing was known."""
        return shares is self._equal

    def rows_in_doubt(self, shares: Shares) -> int:
        """If equal weights are only a default, and uneven batches exist: what must be equal too."""
        return self.input_rows if shares is self._equal and self._has_split_unevenly else 0

    @property
    def stated(self) -> Shares | None:
        """What `weigh` said of the coming backward."""
        statement = self._statement()
        return statement.shares if statement else None

    def refuse_to_guess(self, one: Shares, other: Shares) -> NoReturn:
        raise ShoalError(
            "Cannot tell which batch this loss came from, and it matters: replicas might count "
            f"{one} or {other}. Call `strategy.weigh(len(batch))` before `backward` or `mean` when "
            "you fetch ahead, skip batches or use two loaders at once. Evaluate under `no_grad`."
        )

    def _statement(self) -> Statement | None:
        return next(reversed(self._statements.values())) if self._statements else None

    def _withdraw(self, scope: Pass | None) -> None:
        del self._statements[scope]
        self.has_declined = self.stated is not None and not self.stated.parts[self.rank]

    def _training_passes(self) -> list[Pass]:
        training = [each for each in self._open if not each.evaluating]
        return training or ([] if any(self._unused.values()) else self._open)

    def _waiting(self, passes: list[Pass]) -> list[Shares]:
        if passes:
            return [shares for each in passes for shares in each.waiting()]
        # The loss may come from a batch fetched long ago, or from data that we never saw.
        return [self._equal, *(shares for unused in self._unused.values() for shares in unused)]

    def _only(self, candidates: Iterable[Shares]) -> Shares:
        first, *others = list(candidates) or [self._equal]
        for other in others:
            if other.factors != first.factors:
                self.refuse_to_guess(first, other)
        return first


def _not_from(origin: Pass, candidates: Candidates) -> Candidates:
    return {k: s for k, s in candidates.items() if not s.place or s.place.dataset != origin.dataset}
