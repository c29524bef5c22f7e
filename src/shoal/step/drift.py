"""Finding that replicas' models differ, and saying why.

A write through `.data`, or to a buffer, leaves no mark that a step could look for. So models are
compared before their first update, and then at widening intervals.
"""

from torch import Tensor, nn

from shoal import compat
from shoal.groups.group import Group
from shoal.step.comparing import (
    COMPARING,
    column_sums,
    differing_tensors,
    is_comparable,
    who_differs,
)
from shoal.step.gradients import GradientTable

_USE_DISTRIBUTE = "use `shoal.distribute(model)`, under which it sees the whole batch"


def find_drift(group: Group, table: GradientTable) -> str | None:
    """The first tensor in which replicas differ, with its cause. Every replica calls this."""
    state = dict(zip(table.names, table.parameters, strict=True))
    for prefix, module in _modules(table):  # Buffers that are saved, and are meant to be the same.
        if not (table.has_local_statistics and isinstance(module, compat.BatchNorm)):
            buffers = compat.hooks.persistent_buffers(module)
            state |= {f"{prefix}.{name}".lstrip("."): buffer for name, buffer in buffers}
    tensors = {name: tensor for name, tensor in state.items() if is_comparable(tensor)}
    for name, _, forms in differing_tensors(group, COMPARING, tensors):
        # A buffer whose shape depends on the replica's rows is only a cache.
        if not forms and (who := who_differs(group, column_sums(tensors[name]))):
            return (
                f"Replicas have drifted apart: `{name}` differs between {who}, so the result is "
                f"not one process's. {explain_drift(group, table, tensors[name])}"
            )
    return None


def explain_drift(group: Group, table: GradientTable, tensor: Tensor | None) -> str:
    """The likely reason why one of a model's tensors differs between replicas, and the repair."""
    if any(
        getattr(module, "max_norm", None) is not None and module.weight is tensor
        for _, module in _modules(table)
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
        f"input, as through `.data`, {_USE_DISTRIBUTE}.{group.advise()}"
    )


def _modules(table: GradientTable) -> list[tuple[str, nn.Module]]:
    return [] if (model := table.model()) is None else [*model.named_modules()]
