"""The interface of an update rule."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from torch import nn
from torch.optim import Optimizer

from shoal.algorithms.replica import Replica
from shoal.compat.hooks import Handle


class Algorithm(ABC):
    """An update rule. It holds settings only, so one object can serve many models and replicas.

    Attributes:
        asynchronous: Whether replicas go at their own pace. If so `weigh` and `mean` are local,
            and iterators end independently.
    """

    asynchronous: ClassVar[bool] = False
    # Whether `.grad` is the whole batch's, by the synchronous step. Otherwise it is left local.
    averages_gradients: ClassVar[bool] = False

    def __repr__(self) -> str:
        """Replicas compare this, to be sure that they follow the same rule."""
        settings = {k: v for k, v in vars(self).items() if isinstance(v, (int, float, str))}
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in settings.items())})"

    @abstractmethod
    def attach(
        self, replica: Replica, model: nn.Module, optimizers: Sequence[Optimizer]
    ) -> Sequence[Handle] | None:
        """Hook the rule into a model that is, for now, the same on every replica.

        Every replica calls this, from `prepare`. Returns the handles of the hooks that it added,
        which `strategy.close()` removes. Checkpoints of the model include any of them that has
        `state_dict` and `load_state_dict`.
        """
