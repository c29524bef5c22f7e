"""What became of a distributed model's work: for `explain`, and for the warning that it is slow."""

import logging
from collections import Counter
from collections.abc import Hashable
from typing import TYPE_CHECKING, final

import torch
from torch import nn

from shoal.base.errors import warn_on_chief
from shoal.whole.plan import Plan
from shoal.whole.planner import TOO_FEW_ROWS
from shoal.whole.split.communicator import Communicator
from shoal.whole.work import Work

if TYPE_CHECKING:
    from shoal.whole.calls import DividedModule

log = logging.getLogger("shoal")

_MUCH = 0.25  # Of the work undivided, or of the split bytes gathered.
_MUCH_GATHERED_BYTES = 1 << 18  # A call. Less than this costs less than it takes to say so.
_SETTLING_CALLS = 16  # Before that, a short first batch or one small layer proves nothing.


@final
class Report:
    """Of each kind of call, the 1st, 2nd, 4th and so on are measured, and stand for the others."""

    def __init__(self, model: nn.Module, communicator: Communicator) -> None:
        self.split_bytes = 0  # In outputs that were left split.
        self.plans: dict[DividedModule, Plan] = {}  # The latest.
        self.draws_apart = False  # Whether any replica's draws were not one process's.
        self._model = model
        self._communicator = communicator
        self._calls: Counter[Hashable] = Counter()  # By their kind.
        self._latest: dict[Hashable, tuple[Work, int]] = {}  # Each with its call's number.
        self._earlier = Work()  # Of the calls before those.
        self._has_warned = False

    def say_if_gpus_are_idle(self, device: torch.device) -> None:
        places = {parameter.device.type for parameter in self._model.parameters()}
        if device.type == "cuda" and places == {"cpu"} and self._communicator.rank == 0:
            log.warning(
                "shoal: this %s is on the CPU, and leaves the GPUs idle. To use them, call "
                "`.cuda()` on it and on each batch.",
                type(self._model).__name__,
            )

    def on_opened(self, module: "DividedModule", plan: Plan) -> None:
        if plan is not TOO_FEW_ROWS or module not in self.plans:
            self.plans[module] = plan

    def begin_call(self, kind: Hashable) -> bool:
        """Returns whether to measure it."""
        self._calls[kind] = count = self._calls[kind] + 1
        return not count & (count - 1)

    def on_measured(self, root: "DividedModule", kind: Hashable, work: Work) -> None:
        if kind in self._latest:
            before, number = self._latest[kind]
            self._earlier.add(before, self._calls[kind] - number)
        self._latest[kind] = work, self._calls[kind]
        is_early = self._calls.total() < _SETTLING_CALLS
        if not self._has_warned and (root.module is self._model or not is_early):
            self._warn_if_slow(root, is_early)

    def work(self) -> Work:
        total = Work()
        total.add(self._earlier, 1)
        for kind, (work, number) in self._latest.items():
            total.add(work, self._calls[kind] - number + 1)
        return total

    def explain(self) -> str:
        if not self.plans:
            return "The model has not been called yet, so nothing is known of how it divides."
        work, communicator = self.work(), self._communicator
        # A kernel that is given a whole tensor's address cannot be counted.
        is_wasteful = communicator.gathered and (
            work.undivided or "data_ptr()" in communicator.gathered
        )
        share = min(work.divided_share, 0.99 if is_wasteful else 1)
        lines = [f"{share:.0%} of the work is divided among {communicator.size} replicas."]
        if work.whole:
            lines[0] += (
                f" This one does {work.own / work.whole:.0%} of one process's multiply-adds."
            )
        repeated: Counter[DividedModule] = Counter()
        for (module, _), count in work.undivided.items():
            repeated[module] += count
        order = {module: index for index, module in enumerate(self._model.modules())}
        for module in sorted(self.plans, key=lambda each: order.get(each.module, len(order))):
            line = (
                f"  {module.name} ({type(module.module).__name__}): {_verdict(self.plans[module])}"
            )
            if repeated[module] >= max(work.whole / 200, 1):
                line += f"; it runs whole for {repeated[module] / work.whole:.0%} of the work"
            elif self.plans[module] is TOO_FEW_ROWS and module.module is not self._model:
                continue  # Such as a table of positions.
            lines.append(line)
        if self.draws_apart:
            lines.append("Random draws in compiled code or fused kernels are not one process's.")
        gathered = [f"  {why}: {_size(n)}" for why, n in communicator.gathered.most_common()]
        lines += ["Gathered in all:", *gathered] if gathered else ["Nothing large was gathered."]
        if communicator.output_bytes:
            lines.append(
                f"Small outputs, which are always gathered: {_size(communicator.output_bytes)}."
            )
        return "\n".join(lines)

    def _warn_if_slow(self, root: "DividedModule", is_early: bool) -> None:
        work, gathered, calls = self.work(), self._communicator.gathered, self._calls.total()
        for call in [
            call for call in work.undivided if is_early and call[1] == TOO_FEW_ROWS.reason
        ]:
            del work.undivided[call]
        if work.divided_share < 1 - _MUCH:
            (module, reason), _ = work.undivided.most_common(1)[0]
            finding = (
                f"Only {work.divided_share:.0%} of the work is divided among replicas: "
                f"{module.name} runs whole on each, because it {reason}"
            )
            if root is not module and (outer := self.plans.get(root)) and outer.reason:
                finding += f"; {root.name} is opened because it {outer.reason}"
        elif gathered.total() > max(_MUCH * self.split_bytes, _MUCH_GATHERED_BYTES * calls):
            finding = (
                f"By call {calls} of a {type(self._model).__name__}, every replica has gathered "
                f"{_size(gathered.total())}, most of all for {gathered.most_common(1)[0][0]}"
            )
        else:
            return
        self._has_warned = True
        advice = (
            "The result is right, but slower than it could be. `strategy.explain(model)` has more."
        )
        warn_on_chief(f"{finding}. {advice}", self._communicator.rank)


def _verdict(plan: Plan) -> str:
    if plan.reason:
        return f"opened, because it {plan.reason}"
    return f"divided along axis {plan.axis}{', as `row_wise` says' if plan.is_vouched else ''}"


def _size(nbytes: int) -> str:
    return f"{nbytes / (1 << 20):.1f} MiB" if nbytes >= 1 << 20 else f"{nbytes / (1 << 10):.1f} KiB"
