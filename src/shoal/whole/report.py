"""What became of a distributed model's work: for `explain`, and for the warning that it is slow."""

from collections import Counter
from typing import TYPE_CHECKING

import torch
from torch import nn

from shoal.base.errors import warn_on_chief
from shoal.whole.communicator import Communicator
from shoal.whole.plan import Plan
from shoal.whole.planner import TOO_FEW_ROWS

if TYPE_CHECKING:
    from shoal.whole.calls import DividedModule

_MUCH = 0.25  # Of the work undivided, or of the split bytes gathered.
_MUCH_GATHERED_BYTES = 1 << 18  # A call. Less than this costs less than it takes to say so.
_SETTLING_CALLS = 16  # Before that, a short first batch or one small layer proves nothing.


class Report:
    """Work is counted in uses of parameters, which is rough, but costs nothing to count."""

    def __init__(self, model: nn.Module, communicator: Communicator) -> None:
        self.split_bytes = 0  # In outputs that were left split.
        self._model = model
        self._communicator = communicator
        self._gathered_before = communicator.gathered.copy()
        self._plans: dict[DividedModule, Plan] = {}  # The latest.
        self._row_wise: Counter[DividedModule] = Counter()  # Calls.
        self._by_rules: Counter[DividedModule] = Counter()  # Opened, on split tensors.
        self._undivided: Counter[tuple[DividedModule, str]] = Counter()
        self._calls = 0
        self._has_warned = False

    def on_row_wise(self, module: "DividedModule", plan: Plan) -> None:
        self._plans[module] = plan
        self._row_wise[module] += 1

    def on_opened(self, module: "DividedModule", plan: Plan, is_divided: bool) -> None:
        if plan is not TOO_FEW_ROWS or (module.module is self._model and not self._plans):
            self._plans[module] = plan
        if is_divided:
            self._by_rules[module] += 1
        elif plan is not TOO_FEW_ROWS or torch.is_grad_enabled():  # Sampling one row is no fault.
            self._undivided[module, plan.reason] += 1

    def end_call(self, root: "DividedModule") -> None:
        self._calls += 1
        if self._has_warned or self._calls & (self._calls - 1):  # It looks at 1, 2, 4, 8...
            return
        is_early = self._calls < _SETTLING_CALLS
        if is_early and root.module is not self._model:
            return
        undivided, gathered = self._undivided_work(), self._gathered()
        if is_early:
            undivided = Counter({k: n for k, n in undivided.items() if k[1] != TOO_FEW_ROWS.reason})
        if (share := self._share_beside(undivided.total())) < 1 - _MUCH:
            (module, reason), _ = undivided.most_common(1)[0]
            finding = f"{module.name} runs whole on each, because it {reason}"
            if root is not module and (outer := self._plans.get(root)) and outer.reason:
                finding += f"; {root.name} is opened because it {outer.reason}"
            self._warn_once(f"Only {share:.0%} of the work is divided among replicas: {finding}.")
        elif gathered.total() > max(_MUCH * self.split_bytes, _MUCH_GATHERED_BYTES * self._calls):
            self._warn_once(
                f"Every replica gathers {_size(gathered.total() // self._calls)} for each call of "
                f"the model, most of all for {gathered.most_common(1)[0][0]}."
            )

    def divided_share(self) -> float:
        return self._share_beside(self._undivided_work().total())

    def _share_beside(self, undivided: int) -> float:
        divided = sum(_work(m.module, recurse=True) * calls for m, calls in self._row_wise.items())
        divided += sum(_work(m.module, recurse=False) * n for m, n in self._by_rules.items())
        return divided / (divided + undivided) if undivided else 1.0

    def explain(self) -> str:
        if not self._plans:
            return "The model has not been called yet, so nothing is known of how it divides."
        order = {module: index for index, module in enumerate(self._model.modules())}
        share, size = self.divided_share(), self._communicator.size
        lines = [f"{share:.0%} of the work is divided among {size} replicas."]
        for module in sorted(self._plans, key=lambda each: order.get(each.module, len(order))):
            plan, title = self._plans[module], f"{module.name} ({type(module.module).__name__})"
            verdict = (
                f"opened, because it {plan.reason}"
                if plan.reason
                else f"divided along axis {plan.axis}"
            )
            is_whole = (module, plan.reason) in self._undivided and _work(module.module, False)
            lines.append(f"  {title}: {verdict}{'; it runs whole' if is_whole else ''}")
        gathered = [f"  {why}: {_size(nbytes)}" for why, nbytes in self._gathered().most_common()]
        return "\n".join(
            [
                *lines,
                *(["Gathered in all:", *gathered] if gathered else ["Nothing large was gathered."]),
            ]
        )

    def _undivided_work(self) -> Counter[tuple["DividedModule", str]]:
        return +Counter(
            {key: _work(key[0].module, False) * n for key, n in self._undivided.items()}
        )

    def _gathered(self) -> Counter[str]:
        return self._communicator.gathered - self._gathered_before

    def _warn_once(self, finding: str) -> None:
        self._has_warned = True
        advice = (
            "The result is right, but slower than it could be. `strategy.explain(model)` has more."
        )
        warn_on_chief(f"{finding} {advice}", self._communicator.rank)


def _work(module: nn.Module, recurse: bool) -> int:
    """A lookup touches one row of its table, and any other layer all of its weights."""
    return sum(
        each.embedding_dim
        if isinstance(each, (nn.Embedding, nn.EmbeddingBag))
        else sum(parameter.numel() for parameter in each.parameters(recurse=False))
        for each in (module.modules() if recurse else [module])
    )


def _size(nbytes: int) -> str:
    return f"{nbytes / (1 << 20):.1f} MiB" if nbytes >= 1 << 20 else f"{nbytes / (1 << 10):.1f} KiB"
