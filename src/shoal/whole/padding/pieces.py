"""Choosing which of a replica's rows go through a module together."""

import numpy as np

from shoal.whole.padding.batch import Spans

# What one more call of a model costs, in tokens. A CPU reads all the weights again and adds to all
# their gradients. A GPU must also have enough work for each kernel to hide its launch.
CALL_ON_CPU, CALL_ON_GPU = 48, 2048


def pieces_of(rows: np.ndarray, spans: list[Spans], a_call: float) -> list[list[int]]:
    """Split `rows`, which are in order of length, for as long as that saves more than `a_call`."""

    def tokens_up_to_each(rows: np.ndarray) -> np.ndarray:
        widths = [
            np.maximum.accumulate(each.stops[rows]) - np.minimum.accumulate(each.starts[rows])
            for each in spans
        ]
        return np.sum(widths, 0) * np.arange(1, len(rows) + 1)  # type: ignore[no-any-return]

    heads, tails = tokens_up_to_each(rows), tokens_up_to_each(rows[::-1])[::-1]
    apart = heads[:-1] + tails[1:]
    if not len(apart) or apart.min() + a_call >= heads[-1]:
        return [rows.tolist()]
    halves = np.split(rows, [apart.argmin() + 1])
    return [piece for half in halves for piece in pieces_of(half, spans, a_call)]
