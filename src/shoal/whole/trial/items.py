"""Following a module's loop over a list of tensors, in which each is a row.

An operation in the loop may read only one of them. What the loop makes of each leaves it through
one `stack`, and from there on `coupling.py` can judge it as a batch.
"""

from collections.abc import Hashable

from shoal.whole.trial.recorder import Event, Mark, Value
from shoal.whole.trial.refusals import MixesRows, NotRowWise
from shoal.whole.trial.runs import TrialRun


def without_loops(
    run: TrialRun, items: dict[int, int], has_batch_norm: bool
) -> tuple[list[Event], list[list[Hashable]]]:
    """The other events; and for each row, how the tensors that left the loop were computed.

    `items` has the row of each of the lists' tensors, by its storage. Raises `NotRowWise`.
    """
    events, rows = run.recorder.events, len(run.rows)
    owners, recipes = dict(items), dict.fromkeys(items, 0)
    given = [value for value in events[0].outputs if value.storage not in items]
    batched = {value.storage for value in given}
    others = [Event(Mark.INPUT, [], [value]) for value in given]
    exits: list[list[Hashable]] = [[] for _ in range(rows)]

    def recipe(value: Value) -> Hashable:
        return recipes.get(value.storage, value.storage), value.view

    for event in events[1:]:
        whose = [owners.get(x.storage) for x in event.inputs]
        read = {x.storage for x in event.inputs}
        made = {x.storage for x in event.outputs} - read | {x.storage for x in event.written}
        own = set(whose) - {None}
        if event.name in ("stack", "cat") and whose == [*range(rows)]:
            if event.outputs[0].shape[event.settings["dim"]] != rows:
                raise MixesRows("joins the tensors of a list end to end")
            for row, value in enumerate(event.inputs):
                exits[row].append(recipe(value))
            event, read = Event(Mark.INPUT, [], event.outputs), made
            batched |= made
        elif own:
            is_coupled = len(own) > 1 or (has_batch_norm and "batch_norm" in event.name)
            if is_coupled or read & batched:
                raise MixesRows(f"combines the tensors of a list, in `{event.name}`")
            if not (event.outputs or event.name == Mark.SLICED):
                raise NotRowWise("reads or returns one tensor of a list by itself")
            owners |= dict.fromkeys(made, own.pop() or 0)
        elif read & batched:
            batched |= made
        how = event.name, repr(event.settings), *map(recipe, event.inputs)
        recipes |= dict.fromkeys(made, hash(how))
        others.append(event)

    kept: list[Event] = []  # Constants count if the batch meets them: they may go by its length.
    for event in reversed(others):
        is_exit = not (event.outputs or event.name == Mark.SLICED)
        sliced = event.inputs if event.name == Mark.SLICED else ()
        touched = {x.storage for x in (*event.outputs, *event.written, *sliced)}
        if is_exit or touched & batched or event.name == Mark.INPUT:
            batched.update(value.storage for value in event.inputs)
            kept.append(event)
        elif event.is_random:  # A replica cannot tell how many numbers the others' rows take.
            raise NotRowWise("draws at random for each tensor of a list")
    return kept[::-1], exits
