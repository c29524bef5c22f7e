"""Finding that replicas' models differ, and saying why.

A write through `.data`, or to a buffer, leaves no mark that a step could look for. So models are
compared before their first update, and then at widening intervals.
"""

from collections.abc import Iterator

from torch import Tensor, nn

from shoal import compat
from shoal.data import randomness
from shoal.groups.calls import describe
from shoal.groups.group import Group
from shoal.groups.messages import all_gather_json
from shoal.step.comparing import COMPARING, column_sums, is_comparable, who_differs
from shoal.step.gradients import GradientTable
from shoal.tensors.digests import digest

_USE_DISTRIBUTE = "use `shoal.distribute(model)`, under which it sees the whole batch"


def find_drift(group: Group, table: GradientTable) -> str | None:
    """The first tensor in which replicas differ, with its cause. Every replica calls this."""
    state = [*zip(table.names, table.parameters, strict=True), *_buffers(table)]
    tensors = {name: tensor for name, tensor in state if is_comparable(tensor)}
    mine = {name: [describe(t.dtype, t.shape), digest(t)] for name, t in tensors.items()}
    if len(set(all_gather_json(group, COMPARING, digest(mine)))) == 1:
        return None
    everyone = all_gather_json(group, COMPARING, mine)
    for name in everyone[0]:
        forms, digests = zip(*(theirs.get(name, ["", 0]) for theirs in everyone), strict=True)
        # A buffer whose shape depends on the replica's rows is a cache, and no part of the model.
        is_suspect = len(set(forms)) == 1 and len(set(digests)) > 1
        if is_suspect and (who := who_differs(group, column_sums(tensors[name]))):
            return (
                f"Replicas have drifted apart: `{name}` differs between {who}, so the result is "
                f"not one process's. {explain_drift(table, tensors[name])}"
            )
    return None


def explain_drift(table: GradientTable, tensor: Tensor) -> str:
    """The likely reason why one of a model's tensors differs between replicas, and the repair."""
    model = table.model()
    if any(
        getattr(module, "max_norm", None) is not None and module.weight is tensor
        for module in (model.modules() if model is not None else ())
        if isinstance(module, (nn.Embedding, nn.EmbeddingBag))
    ):
        return (
            "With `max_norm` an embedding rescales only the rows that this replica looks up. "
            f"Rescale all of its rows after each step instead, or {_USE_DISTRIBUTE}."
        )
    if not isinstance(tensor, nn.Parameter):
        return (
            "It is a buffer, which a layer probably updates from this replica's share. Combine "
            f"what it learns with `strategy.all_reduce`, or {_USE_DISTRIBUTE}. If it is meant to "
            "differ, register it with `persistent=False`."
        )
    if table.has_had_a_graph:
        return (
            "After `backward(create_graph=True)` the values in `.grad` are the whole batch's, but "
            "their derivatives are of this replica's share. Take `strategy.mean` of what the "
            "optimizer derives from them."
        )
    return (
        "Load or edit weights in the same way on every replica. If a layer sets them from its "
        f"input, as through `.data`, {_USE_DISTRIBUTE}.{randomness.advice()}"
    )


def _buffers(table: GradientTable) -> Iterator[tuple[str, Tensor]]:
    """Those that a checkpoint would hold, and that are meant to be the same everywhere."""
    model = table.model()
    for prefix, module in model.named_modules() if model is not None else ():
        if not (table.has_local_statistics and isinstance(module, compat.BatchNorm)):
            for name, buffer in compat.hooks.persistent_buffers(module):
                yield f"{prefix}.{name}".lstrip("."), buffer
