"""How far one replica's loop has got in its data, and which batches it has yet to use."""

from dataclasses import dataclass, field

import torch

from shoal.data.shares import BatchId, Shares


@dataclass(eq=False)
class Pass:
    """One iteration over a dataset. A loop that fetches ahead has several batches waiting."""

    dataset: int
    oldest: int  # The first batch that may still be waiting.
    latest: BatchId | None = None
    is_used: bool = False  # Whether the loop has used a batch since the latest fetch.
    is_evaluating: bool = False
    # The latest batch for each way of splitting one. Those split alike need not be told apart.
    _by_factors: dict[tuple[float, ...], Shares] = field(default_factory=dict)

    def add(self, shares: Shares) -> None:
        self.retire_used()
        self.latest = shares.place
        self.is_evaluating = not torch.is_grad_enabled()
        self._by_factors[shares.factors] = shares

    def retire_used(self) -> None:
        self.oldest += self.is_used
        self.is_used = False

    def waiting(self) -> list[Shares]:
        return [s for s in self._by_factors.values() if s.place and s.place.batch >= self.oldest]


class DataProgress:
    """One replica's record. Replicas that run the same loop have equal `places`."""

    def __init__(self) -> None:
        self.passes: list[Pass] = []  # The open ones. The one most recently fetched from is last.
        self.has_split_unevenly = False
        self.updates = 0  # Backwards and steps so far.
        self.is_accumulating = False  # A backward has come since the last step.
        self._left_over: dict[int, list[Shares]] = {}  # Fetched ahead, in passes that have ended.
        self._has_ended_a_pass = False

    @property
    def in_pass(self) -> bool:
        return bool(self.passes)

    @property
    def places(self) -> tuple[BatchId, ...]:
        """How far each open pass has got."""
        return tuple([each.latest for each in self.passes if each.latest])

    @property
    def whereabouts(self) -> str:
        """The places, worded to end a phrase in a message."""
        return f", on {' and '.join(map(str, self.places))}" if self.places else ""

    # ---- What happens in the loop ----

    def on_fetch(self, origin: Pass, shares: Shares) -> None:
        if origin in self.passes:
            self.passes.remove(origin)
        for other in self.passes:  # An iterator that was only peeked at may stay open for ever.
            other.is_evaluating |= other.dataset == origin.dataset
        self.passes.append(origin)
        origin.add(shares)
        self.has_split_unevenly |= not shares.is_even

    def on_pass_end(self, origin: Pass) -> None:
        self.passes.remove(origin)
        origin.retire_used()
        self._has_ended_a_pass = True
        if not origin.is_evaluating and (waiting := origin.waiting()):
            self._left_over[origin.dataset] = waiting
        else:  # A job may go through thousands of datasets.
            self._left_over.pop(origin.dataset, None)

    def on_forward(self, batches: list[Shares], is_training: bool) -> None:
        """A model was called on these batches; with none, on tensors of unknown origin."""
        for shares in batches:
            for each in self.passes:
                if shares.place and each.latest and shares.place[:2] == each.latest[:2]:
                    each.oldest = max(each.oldest, min(shares.place.batch, each.latest.batch))
                    each.is_used, each.is_evaluating = True, not is_training
        if not batches and self.passes:
            self.passes[-1].is_used = not is_training  # In training only a backward uses one up.

    def on_backward(self) -> None:
        self.is_accumulating = True
        self.updates += 1
        for each in self.passes:
            each.is_used = True

    def on_step(self) -> None:
        self.is_accumulating = False
        self.updates += 1
        for each in self.passes:
            each.is_used = True

    # ---- Which batches a value may have come from. None stands for data that Shoal never saw ----

    def candidates_for_backward(self) -> list[Shares | None]:
        if not self.passes and not self._has_ended_a_pass:
            return []
        training = [each for each in self.passes if not each.is_evaluating]
        return self._waiting(training or ([] if self._left_over else self.passes))

    def candidates_for_mean(self) -> list[Shares | None]:
        return self._waiting(self.passes[-1:])

    def _waiting(self, passes: list[Pass]) -> list[Shares | None]:
        if passes:
            return [shares for each in passes for shares in each.waiting()]
        return [None, *(shares for batches in self._left_over.values() for shares in batches)]
