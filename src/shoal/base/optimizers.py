"""Reading an optimizer's parameter groups."""

from torch import Tensor
from torch.optim import Optimizer


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def copy_hyperparameters(source: Optimizer, target: Optimizer) -> None:
    for ours, theirs in zip(source.param_groups, target.param_groups, strict=True):
        theirs.update({name: value for name, value in ours.items() if name != "params"})
