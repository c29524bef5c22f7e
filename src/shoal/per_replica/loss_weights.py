"""What each replica counts for in a backward, or in a mean.

Replicas hold different numbers of rows, so a gradient is right only when it is weighted by the
batch that it came from. The user's loop does not say which that is. In order of preference, it is:

1. what the user said, with `strategy.weigh`;
2. the batch whose output autograd has come back through;
3. the batch that went into a model;
4. the batch that was fetched and not used yet;
5. none, and all replicas count equally.

Where that leaves batches that are split differently, this raises rather than guess.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NoReturn

import torch

from shoal.base.errors import ShoalError
from shoal.data.progress import DataProgress, Pass
from shoal.data.randomness import OWN_STREAMS
from shoal.data.shares import Shares
from shoal.step.loop import Scene

# Batches by their factors: those that are split alike need not be told apart.
Candidates = dict[tuple[float, ...], Shares]


@dataclass(eq=False)
class _Stated:
    """A call of `weigh` that no backward has used yet."""

    shares: Shares
    is_for_evaluation: bool
    is_read: bool = False  # By `mean`.

    @property
    def ends_with_batch(self) -> bool:
        """Otherwise it waits for a backward."""
        return self.is_read or self.is_for_evaluation


class LossWeights:
    """One replica's record. Replicas that run the same loop reach the same conclusions.

    `all_gather` takes this replica's part and returns everyone's. It is called only when shares
    that were noted without asking the others turn out to be for a synchronous algorithm.
    """

    def __init__(
        self,
        rank: int,
        size: int,
        progress: DataProgress,
        all_gather: Callable[[float], Sequence[float]],
    ) -> None:
        self.rank = rank
        self.has_no_rows = False  # In the latest batch.
        self.has_declined = False  # By `weigh(0)`, for the coming backward.
        self.is_sitting_out = False  # Of the latest forward, whose rows must not count.
        self.input_rows = 0  # Of the first tensor that went into the latest forward.
        self._equal = self.last_backward = Shares((1,) * size)
        self.progress = progress
        self.all_gather = all_gather
        self._stated: dict[Pass | None, _Stated] = {}  # By the pass that was open; latest last.
        self._reached: Candidates = {}
        self._entered: Candidates = {}
        self._spent: Shares | None = None  # What an earlier backward on this batch was weighed by.
        self._batch: Shares | None = None  # The latest to be fetched or to enter a model.
        self._current: Shares | None = None  # What `mean` goes by.

    @property
    def is_idle(self) -> bool:
        return self.has_declined or self.has_no_rows

    @property
    def stated(self) -> Shares | None:
        """What `weigh` said of the coming backward."""
        return next(reversed(self._stated.values())).shares if self._stated else None

    # ---- What happens in the loop ----

    def on_fetch(self, origin: Pass, shares: Shares) -> None:
        self.progress.on_fetch(origin, shares)
        self.has_no_rows = not shares.parts[self.rank]
        self.is_sitting_out = False
        self._batch = self._current = shares
        self._spent = None
        self._entered = _not_from(origin, self._entered)
        for scope in (origin, None):
            if scope in self._stated and self._stated[scope].ends_with_batch:
                self._withdraw(scope)

    def on_pass_end(self, origin: Pass) -> None:
        if origin not in self.progress.passes:
            return
        self.progress.on_pass_end(origin)
        self._entered = _not_from(origin, self._entered)
        self._reached = _not_from(origin, self._reached)
        self.has_no_rows = False
        if origin in self._stated and self._stated[origin].ends_with_batch:
            self._withdraw(origin)
        if self.progress.in_pass:
            self._current = None

    def on_weigh(self, shares: Shares) -> None:
        scope = self.progress.passes[-1] if self.progress.in_pass else None
        self._stated.pop(scope, None)
        self._stated[scope] = _Stated(shares, not torch.is_grad_enabled())
        self.has_declined = not shares.parts[self.rank]
        self._current = shares

    def on_forward(self, batches: list[Shares]) -> None:
        """A model was called on these batches; with none, on tensors of unknown origin."""
        is_training = torch.is_grad_enabled()
        self.progress.on_forward(batches, is_training)
        for shares in batches if is_training else ():
            self._entered[shares.factors] = shares

        if batches and batches[0] is not self._batch:
            self._batch, self._spent = batches[0], None
        elif self._current is not self._batch and (batches or self.progress.in_pass):
            return  # It is still the batch that `weigh` spoke of.
        if not self._stated or next(reversed(self._stated.values())).is_read:
            self._current = batches[0] if batches else None

    def on_output_gradient(self, batches: list[Shares]) -> None:
        """Autograd has come back to the output that a model gave for these batches."""
        for shares in batches:
            self._reached[shares.factors] = shares

    def on_backward(self, used: Shares) -> None:
        """Gradients were weighted by `used`. Raises if the backward has since shown that wrong."""
        self.last_backward = shares = self.for_backward()
        if shares.factors != used.factors:
            _refuse_to_guess(shares, used)
        self.on_weighted(shares)

    def on_weighted(self, shares: Shares) -> None:
        """Gradients were weighted by `shares`, and the next ones start afresh."""
        is_known_batch = self._reached or self._entered or self.progress.in_pass
        self._spent = shares if self._stated and is_known_batch else None
        self._current = shares
        self._entered, self._reached, self._stated, self.has_declined = {}, {}, {}, False
        self.progress.on_backward()

    def on_step(self) -> None:
        self._reached, self._stated, self.has_declined = {}, {}, False
        self.progress.on_step()

    def reset(self) -> None:
        """Forget a step that failed part of the way through."""
        self.on_step()
        self._entered, self._spent = {}, None

    # ---- What follows from it ----

    def for_backward(self) -> Shares:
        if (stated := self.stated) is not None:
            return self._only([stated])
        known = self._reached or self._entered
        shares = self._only(known.values() if known else self.progress.candidates_for_backward())
        if self._spent is not None and self._spent.factors != shares.factors:
            raise ShoalError(
                f"An earlier backward on this batch was weighed {self._spent}; by rows this one "
                f"would count {shares}. Call `strategy.weigh(count)` before each backward."
            )
        return shares

    def join_counting(self) -> None:
        """For a replica that sat a backward out: the others may be asking for its rows."""
        if self._batch is not None and not (self._stated or self.progress.is_accumulating):
            self._only([self._batch])

    def for_gradients_set_by_hand(self) -> Shares:
        if self._current is None or self._stated or self._reached or self._entered:
            return self.for_backward()
        return self._only([self._current])

    def for_mean(self) -> Shares:
        for scope, stated in list(self._stated.items()):
            if stated.shares is self._current:
                stated.is_read = True
                if stated.is_for_evaluation and scope is None:
                    self._withdraw(scope)
        current = self._current
        return self._only([current] if current else self.progress.candidates_for_mean())

    def scene(self) -> Scene:
        shares, progress = self.last_backward, self.progress
        is_default = shares is self._equal  # Then nothing is known of the batch.
        return Scene(
            places := progress.places,
            shares.place,
            shares.factors,
            rows=(is_default and self.input_rows) or shares.parts[self.rank],
            input_rows=self.input_rows,
            is_guess=is_default and progress.has_split_unevenly,
            is_idle=self.has_declined or self.has_no_rows,
            advice=OWN_STREAMS if places else "",
        )

    def _withdraw(self, scope: Pass | None) -> None:
        del self._stated[scope]
        self.has_declined = self.stated is not None and not self.stated.parts[self.rank]

    def _only(self, candidates: Iterable[Shares | None]) -> Shares:
        first = None
        for candidate in candidates:
            shares = candidate or self._equal
            if shares.is_local:
                shares.complete(tuple(self.all_gather(shares.parts[self.rank])))
            first = first or shares
            if shares.factors != first.factors:
                _refuse_to_guess(first, shares)
        return first or self._equal


def _refuse_to_guess(one: Shares, other: Shares) -> NoReturn:
    raise ShoalError(
        "Cannot tell which batch this loss came from, and it matters: replicas might count "
        f"{one} or {other}. Call `strategy.weigh(len(batch))` before `backward` or `mean` when "
        "you fetch ahead, skip batches or use two loaders at once. Evaluate under `no_grad`."
    )


def _not_from(origin: Pass, candidates: Candidates) -> Candidates:
    return {k: s for k, s in candidates.items() if not s.place or s.place.dataset != origin.dataset}
