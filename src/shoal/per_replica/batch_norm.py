"""BatchNorm over the whole batch, where each replica's loss counts by its share."""

from typing import Any, final

import torch
from torch import Tensor, nn

from shoal import compat
from shoal.per_replica.loss_weights import LossWeights
from shoal.step.batch_norm.layer import GlobalStatistics, Member, diverted
from shoal.step.prepared import PreparedModel


def use_global_statistics(
    model: nn.Module, replica: Member, weights: LossWeights, loss_is_summed: bool
) -> list[compat.hooks.Handle]:
    """Layers that have them already, as shared ones may, are skipped."""
    handles = []
    for name, module in model.named_modules():
        if isinstance(module, compat.BatchNorm) and compat.hooks.attached(module, _Layer) is None:
            layer = _Layer(f"BatchNorm `{name}`", replica, weights, loss_is_summed)
            layer.record = PreparedModel.of(model)
            handles += [compat.hooks.attach(module, layer), layer.take_over(module)]
    return handles


@final
class _Layer(GlobalStatistics):
    record: object  # A layer may outlive its model, and `close` must still find it.

    def __init__(self, name: str, replica: Member, weights: LossWeights, is_summed: bool) -> None:
        super().__init__(name, replica)
        self._weights = weights
        self._is_summed = is_summed

    def take_over(self, module: compat.BatchNorm) -> compat.hooks.Handle:
        alone, together = compat.hooks.own_forward(module), diverted(module, self.normalise)

        def forward(*args: Any, **kwargs: Any) -> Any:
            # Outside a batch loop, evaluation may be one replica's own business.
            if module.training or (module.running_mean is None and self._weights.progress.in_pass):
                return together(*args, **kwargs)
            return alone(*args, **kwargs)

        return compat.hooks.replace_forward(module, forward)

    def own_count(self, x: Tensor) -> int:
        return 0 if self._weights.is_sitting_out else super().own_count(x)

    def factor(self) -> float:
        # A gradient penalty differentiates a sum of outputs, in which every row counts once.
        if torch.is_grad_enabled() and compat.in_autograd_grad():
            return 1.0
        factor = self._weights.for_backward().factors[self.group.rank]
        return float(factor > 0) if self._is_summed else factor
