"""The steps of a decoding loop: choosing tokens from split scores, and reordering a split cache.

The loop's own tensors, such as the text so far, are small, and it does many things to them for each
token. So the choices are exchanged at once, which keeps all of those plain. Outside decoding
they stay split, as one replica alone may compute what nobody reads.
"""

from bisect import bisect_right
from functools import lru_cache, partial
from itertools import accumulate
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor

from shoal.base.nests import map_leaves
from shoal.whole import sampling
from shoal.whole.split.communicator import Sizes
from shoal.whole.split.rules import along, indexing, reductions  # noqa: F401 - Their rules first.
from shoal.whole.split.rules.call import RULES, Local, OpCall, Rule, require, rule_for

_MOST_CHOICES = 32  # For a row. A beam search keeps two candidates for each beam.


def _choosing(rule: Rule, call: OpCall) -> Any:
    found = rule(call)
    is_choice = call.lead.ndim == 2 and (call["k"] or 1) <= _MOST_CHOICES
    if not (is_choice and isinstance(found, Local)):
        return found
    name = call.schema.name

    def recipe(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = found(args, kwargs)
        if torch.is_grad_enabled() or not args[0].communicator.is_decoding:
            return result
        return map_leaves(methodcaller("gather_whole", name), result)

    return recipe


@rule_for("multinomial")
def multinomial(call: OpCall) -> Any:
    chances, sizes, communicator = call.lead, call.sizes, call.communicator
    require(chances.ndim == 2 and chances.split_axis == 0 and chances.is_contiguous())
    require(min(sizes) > 0)
    own, count = chances.own_rows().contiguous(), call["num_samples"]
    others = sum(sizes[: communicator.rank]), sum(sizes[communicator.rank + 1 :])
    try:
        tokens = sampling.sample(own, *others, count, call["replacement"], call["generator"])
    except RuntimeError:
        if not own.is_cpu:
            raise
        tokens = own.new_full((len(own), max(count, 1)), -1, dtype=torch.long)
    tokens = communicator.gather(tokens, 0, sizes, call.schema.name)
    # If some rows' chances were invalid, every replica must raise torch's own error.
    require(not tokens.is_cpu or tokens.min() >= 0)
    return tokens


def _reordering(rule: Rule, call: OpCall) -> Any:
    """As in `keys[beams]`. The shares stay as they are, and only rows that change hands travel."""
    tensor, communicator = call["self"], call.communicator
    *skipped, numbers = call["indices"] or [
        *[None] * (call["dim"] % max(tensor.ndim, 1)),
        call["index"],
    ]
    axis, total = len(skipped), sum(call.sizes)
    if not (
        (tensor is call.lead and tensor.split_axis == axis and not torch.is_grad_enabled())
        and all(each is None for each in skipped)
        and (type(numbers) is Tensor and numbers.dtype in (torch.int32, torch.int64))
        and numbers.shape == (total,)
    ):
        return rule(call)
    order = (*call.part(numbers, None).tolist(),)
    require(min(order) >= 0 and max(order) < total)
    sent, counts, picks = _moves(order, call.sizes, communicator.rank, tensor.device)
    rows = tensor.own_rows()
    if any(counts):
        arrived = communicator.gather(rows.index_select(axis, sent), axis, counts, call.schema.name)
        rows = torch.cat([rows, arrived], axis)
    return tensor.new_split(rows.index_select(axis, picks), axis, call.sizes)


@lru_cache(maxsize=1)  # All of a cache's tensors get one order.
def _moves(
    order: tuple[int, ...], sizes: Sizes, rank: int, device: torch.device
) -> tuple[Tensor, Sizes, Tensor]:
    """The rows that this replica sends; how many each does; and its picks among own and sent."""
    ends = [*accumulate(sizes)]
    own = range(ends[rank] - sizes[rank], ends[rank])
    owner = partial(bisect_right, ends)
    moving = sorted({row for place, row in enumerate(order) if owner(row) != owner(place)})
    counts = tuple(sum(owner(row) == each for row in moving) for each in range(len(sizes)))
    places = {row: place for place, row in enumerate([*own, *moving])}
    as_tensor = partial(torch.tensor, dtype=torch.long, device=device)
    sent = [row - own.start for row in moving if row in own]
    return as_tensor(sent), counts, as_tensor([places[order[place]] for place in own])


for _name in "argmax", "topk":
    rule_for(_name)(partial(_choosing, RULES[f"aten.{_name}"]))
for _name in "index", "index_select":
    rule_for(_name)(partial(_reordering, RULES[f"aten.{_name}"]))
