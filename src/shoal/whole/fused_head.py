"""Dividing a kernel that is given tokens and a head's weight, and has a result for each token.

No module is called, so there can be no trial: a library's integration vouches for its own kernel.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from shoal.base.nests import map_tensors
from shoal.data.splitting import share_sizes
from shoal.whole import boundary
from shoal.whole.context import NamedModule
from shoal.whole.model import DistributedModel
from shoal.whole.plan import Plan
from shoal.whole.split.tensor import SplitTensor

_BY_TOKENS = Plan(manner=" by tokens, in a fused kernel")


def on_own_tokens(
    model: DistributedModel, head: nn.Module, kernel: Callable[..., Any], given: Mapping[str, Any]
) -> Any:
    """`kernel(*given.values())`, with plain results. Every replica calls this.

    Tensors have the tokens along their first axis, unless they are named for a weight or a bias.
    """
    context, report, named = model.context, model.report, NamedModule("the head", head)
    communicator, arguments = report.communicator, dict(given)
    names = [
        k for k in given if isinstance(given[k], Tensor) and not k.endswith(("weight", "bias"))
    ]
    lead = given[names[0]]
    is_split = isinstance(lead, SplitTensor) and lead.split_axis == 0
    sizes = lead.split_sizes if is_split else share_sizes(len(lead), communicator.size)
    layout = boundary.RowLayout(0, sizes, communicator)
    arguments |= {name: boundary.enter(given[name], layout) for name in names}

    def run() -> Any:
        context.scope = "own rows"
        context.own_share = max(sizes[communicator.rank], 1) / max(len(lead), 1)
        try:
            return kernel(*arguments.values())
        finally:
            context.scope = "whole batch"

    report.plans[named] = _BY_TOKENS
    results = run() if report.is_running else report.run(run, named, _BY_TOKENS)
    leave = partial(boundary.leave, layout=layout, gathers=True, see=model.on_gradient)
    return map_tensors(leave, results)
