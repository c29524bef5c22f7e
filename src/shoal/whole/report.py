"""What became of a distributed model's work: for `explain`, and for the warning that it is slow."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, final

import torch
from torch import nn

from shoal.base.errors import warn_on_chief
from shoal.whole.context import Context, NamedModule
from shoal.whole.plan import TOO_FEW_ROWS, Plan
from shoal.whole.split.communicator import Communicator
from shoal.whole.work import Meter, MultiplyAdds, in_parts

log = logging.getLogger("shoal")

_MUCH = 0.25  # Of the work undivided, or of the split bytes gathered.
_MUCH_GATHERED_BYTES = 1 << 18  # A call. Less than this costs less than it takes to say so.
_SETTLING_CALLS = 16  # Before that, a short first batch or one small layer proves nothing.
_SLOW = "{}. The result is right, but slower than it could be. `strategy.explain(model)` has more."


@final
class Report:
    """Of each kind of call, the 1st, 2nd, 4th and so on are measured, and stand for the next."""

    def __init__(self, model: nn.Module, context: Context) -> None:
        shared = context.communicator
        self.communicator = Communicator(shared.group, shared.samples, shared.shared)
        self.split_bytes = 0  # In outputs that were left split.
        self.plans: dict[NamedModule, Plan] = {}  # The latest.
        self.draws_apart = False  # Whether any replica's draws were not one process's.
        self.calls: Counter[Hashable] = Counter()  # By their kind.
        self.listed: list[tuple[NamedModule, Plan | None]] | None = None  # Calls, if wanted.
        self._model = model
        self._context = context
        self._measured: list[tuple[Hashable, int, MultiplyAdds]] = []  # With the call's number.
        self._has_warned = self.communicator.size == 1  # One replica has nobody to divide with.

    @property
    def is_running(self) -> bool:
        return self.communicator.shared.called is self.communicator

    def run(self, call: Callable[[], Any], root: NamedModule, plan: Plan | None) -> Any:
        """Make the model's outermost call, and charge its gathering and its work to the model.

        Without a `plan`, its work does not count.
        """
        kind, shared = (
            (root, plan and plan.reason, torch.is_grad_enabled()),
            self.communicator.shared,
        )
        is_measured = plan is not None and self._is_due(kind)
        self.calls[kind] += plan is not None
        if self.listed is not None:
            self.listed.append((root, plan))
        outer, shared.called = shared.called, self.communicator
        try:
            if not is_measured:
                return call()
            with Meter(self._context) as meter, in_parts():
                result = call()
        finally:
            shared.called = outer
        self._measured.append((kind, self.calls[kind], meter.work))
        is_early = self.calls.total() < _SETTLING_CALLS
        is_telling = not self._has_warned and (root.module is self._model or not is_early)
        if is_telling and (finding := self._why_slow(root, is_early)):
            self._has_warned = True
            warn_on_chief(_SLOW.format(finding), self.communicator.rank)
        return result

    def _is_due(self, kind: Hashable) -> bool:
        """Whether this is call 1, 2, 4, 8 and so on of its kind."""
        return not self.calls[kind] & (self.calls[kind] + 1)

    def on_opened(self, module: NamedModule, plan: Plan) -> None:
        if plan is not TOO_FEW_ROWS or module not in self.plans:
            self.plans[module] = plan

    def say_if_gpus_are_idle(self) -> None:
        places, replica = {p.device.type for p in self._model.parameters()}, self._context.replica
        if replica.device.type == "cuda" and places == {"cpu"} and self.communicator.rank == 0:
            log.warning(
                "shoal: this %s is on the CPU, and leaves the GPUs idle. To use them, call "
                "`.cuda()` on it and on each batch.",
                type(self._model).__name__,
            )

    def work(self) -> MultiplyAdds:
        total = MultiplyAdds()
        for kind, number, work in self._measured:
            total.add(work, times=min(number, self.calls[kind] - number + 1))
        return total

    def explain(self) -> str:
        if not self.plans:
            return "The model has not been called yet, so nothing is known of how it divides."
        work, gathered = self.work(), self.communicator.gathered
        # A kernel that is given a whole tensor's address cannot be counted.
        is_wasteful = gathered and (work.undivided or "data_ptr()" in gathered)
        share = min(work.divided_share, 0.99 if is_wasteful else 1)
        lines = [f"{share:.0%} of the work is divided among {self.communicator.size} replicas."]
        if work.whole:
            lines[0] += (
                f" This one does {work.own / work.whole:.0%} of one process's multiply-adds."
            )
        order = {module: index for index, module in enumerate(self._model.modules())}
        for named in sorted(self.plans, key=lambda each: order.get(each.module, len(order))):
            line = f"  {named.name} ({type(named.module).__name__}): {self.plans[named]}"
            repeated = sum(count for (each, _), count in work.undivided.items() if each == named)
            if repeated >= max(work.whole / 200, 1):
                line += f"; it runs whole for {repeated / work.whole:.0%} of the work"
            elif self.plans[named] is TOO_FEW_ROWS and named.module is not self._model:
                continue  # Such as a table of positions.
            lines.append(line)
        if self.draws_apart:
            lines.append("Random draws in compiled code or fused kernels are not one process's.")
        lines.append("Gathered in all:" if gathered else "Nothing large was gathered.")
        lines += [f"  {why}: {_size(nbytes)}" for why, nbytes in gathered.most_common()]
        if small := self.communicator.output_bytes:
            lines.append(f"Small outputs, which are always gathered: {_size(small)}.")
        return "\n".join(lines)

    def _why_slow(self, root: NamedModule, is_early: bool) -> str | None:
        work, gathered, calls = self.work(), self.communicator.gathered, self.calls.total()
        for call in [call for call in work.undivided if is_early and call[1] is TOO_FEW_ROWS]:
            del work.undivided[call]
        if work.divided_share < 1 - _MUCH:
            (module, plan), _ = work.undivided.most_common(1)[0]
            finding = (
                f"Only {work.divided_share:.0%} of the work is divided among replicas: "
                f"{module.name} runs whole on each, because it {plan.reason}"
            )
            if root != module and (outer := self.plans.get(root)) and outer.reason:
                finding += f"; {root.name} is opened because it {outer.reason}"
            return finding
        split_bytes = self.split_bytes + self.communicator.spread_bytes
        if gathered.total() > max(_MUCH * split_bytes, _MUCH_GATHERED_BYTES * calls):
            return (
                f"By call {calls} of a {type(self._model).__name__}, every replica has gathered "
                f"{_size(gathered.total())}, most of all for {gathered.most_common(1)[0][0]}"
            )
        return None


def _size(nbytes: int) -> str:
    return f"{nbytes / (1 << 20):.1f} MiB" if nbytes >= 1 << 20 else f"{nbytes / (1 << 10):.1f} KiB"
