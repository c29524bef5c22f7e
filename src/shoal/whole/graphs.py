"""Questions about the autograd graph behind a module's results."""

from collections.abc import Iterator, Sequence

from torch import Tensor
from torch.autograd.graph import Node

from shoal import compat


def nodes_behind(tensors: Sequence[Tensor], oldest: int) -> Iterator[Node]:
    """Each node that they depend on, going no further back than to ones older than `oldest`."""
    pending, seen = [tensor.grad_fn for tensor in tensors], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            yield node
            if compat.tracing.node_number(node) >= oldest:
                pending += [following for following, _ in node.next_functions]


def ancestors_among(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Those from which another was computed, as are the features in `return head(h), h`."""
    made = {(each.grad_fn, each.output_nr): each for each in tensors if each.grad_fn is not None}
    if len(made) < 2:
        return []
    oldest = min(compat.tracing.node_number(node) for node, _ in made)
    used = {edge for node in nodes_behind(tensors, oldest) for edge in node.next_functions}
    return [tensor for edge, tensor in made.items() if edge in used]
