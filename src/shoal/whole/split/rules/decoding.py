"""The steps of a decoding loop: choosing tokens from split scores, and reordering a split cache.

The loop's own tensors, such as the text so far, are small, and it does many things to them for each
token. So the choices are exchanged at once, which keeps all of those plain. Outside decoding
they stay split, as one replica alone may compute what nobody reads.
"""

from bisect import bisect_right
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from shoal import compat
from shoal.base.nests import map_tensors
from shoal.whole import sampling
from shoal.whole.split.communicator import Sizes
from shoal.whole.split.operand import Split
from shoal.whole.split.rules import along, indexing, reductions  # noqa: F401 - Their rules first.
from shoal.whole.split.rules.call import RULES, Declined, Local, OpCall, Rule, require, rule_for

_MOST_CHOICES = 32  # For a row. A beam search keeps two candidates for each beam.


def _choosing(rule: Rule, call: OpCall) -> Any:
    found, name = rule(call), call.schema.name
    if call.lead.ndim != 2 or call.schema.written or not isinstance(found, Local):
        return found

    is_greedy = name == "aten.argmax" and not (call.lead.split_axis or call["keepdim"])

    def exchanged(result: Tensor) -> Tensor:
        if isinstance(result, Split) and result.numel() <= _MOST_CHOICES * sum(result.split_sizes):
            return result.gather_whole(name)
        return result

    def recipe(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        scores = args[0]
        is_decoding = isinstance(scores, Split) and scores.communicator.is_decoding
        if not is_decoding or torch.is_grad_enabled():
            return found(args, kwargs)
        if is_greedy:
            return scores.communicator.gather(
                sampling.best(scores.own_rows()), 0, scores.split_sizes, name
            )
        return map_tensors(exchanged, found(args, kwargs))

    return recipe


@rule_for("multinomial")
def multinomial(call: OpCall) -> Any:
    chances, sizes, communicator = call.lead, call.sizes, call.communicator
    require(chances.ndim == 2 and chances.split_axis == 0 and chances.is_contiguous())
    require(min(sizes) > 0 and 0 < call["num_samples"] <= chances.shape[1])
    require(chances.is_floating_point())
    others = sum(sizes[: communicator.rank]), sum(sizes[communicator.rank + 1 :])
    how = sampling.Sampling(*others, call["num_samples"], call["replacement"], call["generator"])
    state = (generator := how.generator or torch.default_generator).get_state()
    tokens = communicator.gather(how.draw(chances.own_rows()), 0, sizes, call.schema.name)
    if tokens.is_cpu and tokens.min() < 0:  # Then every replica must raise torch's own error.
        generator.set_state(state)
        raise Declined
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
        and (numbers is not None and numbers.dtype in (torch.int32, torch.int64))
        and numbers.shape == (total,)
    ):
        return rule(call)
    order = _read_order(call, numbers)
    require(min(order) >= 0 and max(order) < total)
    sent, counts, picks = _moves(order, call.sizes, communicator.rank, tensor.device)
    rows = tensor.own_rows()
    if any(counts):
        arrived = communicator.gather(rows.index_select(axis, sent), axis, counts, call.schema.name)
        rows = torch.cat([rows, arrived], axis)
    layout = call["indices"] and indexing.order_picked(tensor, call["indices"])
    return tensor.new_split(rows.index_select(axis, picks), axis, call.sizes, layout)


def _read_order(call: OpCall, numbers: Tensor) -> tuple[int, ...]:
    """Split `numbers` are gathered, and a GPU's waited for, once for all of a cache's tensors."""
    communicator, name = call.communicator, call.schema.name
    plain = call.part(numbers.as_whole(name) if isinstance(numbers, Split) else numbers, None)
    if numbers.is_cpu or numbers.is_inference() or not communicator.is_decoding:
        return (*plain.tolist(),)
    # Torch does not count a custom kernel's edits, so a reading lasts only until the next call.
    now = compat.version(numbers), communicator.samples.turn
    source, when, order = communicator.beams
    if source is not numbers or when != now:
        order = (*plain.tolist(),)
        communicator.beams = numbers, now, order
    return order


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


for _name in "argmax", "max", "topk", "gather":
    rule_for(_name)(partial(_choosing, RULES[f"aten.{_name}"]))
for _name in "index", "index_select":
    rule_for(_name)(partial(_reordering, RULES[f"aten.{_name}"]))
