"""What each process of a check runs: the script, with its optimizer steps recorded or compared.

Usage: python -m shoal.check.probe RUN (SCRIPT | -m MODULE) [ARGUMENT ...]
"""

import functools
import inspect
import math
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, cast, get_args

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from shoal import compat
from shoal.algorithms.synchronous_sgd import SynchronousSGD
from shoal.base import environment, refusals
from shoal.base.errors import ShoalError
from shoal.check.comparison import AS_LARGE, Kind, Tensors, compare, norm, own_part
from shoal.check.observer import Models, Observer
from shoal.check.patching import wrap
from shoal.check.records import RATES, Log, Run, Step, TensorStore, read_logs
from shoal.check.sandbox import move_across_overlays
from shoal.check.steps import HandSteps, OptimizerSteps
from shoal.checkpoint import checkpointer
from shoal.checkpoint.checkpointer import Checkpointer
from shoal.checkpoint.storage.disk import DiskPath
from shoal.cluster import launched
from shoal.data import shares
from shoal.launcher.workers.worker import run_as_main
from shoal.strategies import auto, devices
from shoal.strategies.strategy import Strategy
from shoal.tensors.digests import digest
from shoal.whole.model import DistributedModel

_PARTING_SECONDS = 60.0
_PATIENCE = 4  # The reference takes up to this many times its steps to see every optimizer step.


class Probe:
    """Once installed it stays for the life of the process, which it ends after the last step."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._rank = environment.number("RANK", 0)
        self._log = Log()
        self._store = TensorStore(run.folder)
        self.models = Models(self._disturb)
        self._observer = Observer()
        self._managed = weakref.WeakSet[nn.Module]()  # The models that Shoal was given.
        self._hand_steps = HandSteps(self, waits=run.role == "reference")
        self._optimizers = OptimizerSteps(self, self._hand_steps)
        # Compared runs start from step 0, since a finished job would take no step.
        self._has_checkpoints = run.role == "unchanged" and run.is_sandboxed
        self._jitter = torch.Generator().manual_seed(0)

    def install(self) -> None:
        torch.compiler.set_stance("force_eager")  # A compiled kernel would draw unseen.
        wrap(checkpointer, "locate", self._on_locate)
        wrap(Checkpointer, "save", functools.partial(self._use_checkpoints, None))
        wrap(Checkpointer, "restore", functools.partial(self._use_checkpoints, 0))
        wrap(Strategy, "prepare", self._on_given)
        wrap(Strategy, "distribute", self._on_given)
        wrap(torch.autocast, "__init__", self._on_autocast)
        # Several processes would train on the CPU of a Mac, so one must too, to be compared.
        wrap(auto, "device_for_one", lambda _: devices.default_device(0))
        wrap(shares, "rows_of_all", self._on_batch_per_replica)
        for name in ("rename", "replace") if self._run.is_sandboxed else ():
            wrap(os, name, move_across_overlays)
        self.models.install()
        self._optimizers.install()
        if self._run.role != "unchanged":
            self._observer.install()
            # A comparison says more than an error. The unchanged run shows what is refused.
            refusals.allow(*get_args(refusals.Kind))
        self._hand_steps.install()

    def finish(self) -> None:
        """Call this when the script has ended, which may be right after a step by hand."""
        self._hand_steps.look()
        self._require_joined()

    def _on_locate(self, original: Any, *args: Any) -> Any:
        location = original(*args)
        self._has_checkpoints &= isinstance(location, DiskPath)  # No sandbox covers a bucket.
        return location

    def _use_checkpoints(self, otherwise: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) if self._has_checkpoints else otherwise

    def _on_batch_per_replica(self, original: Any, rows: int, replicas: int) -> Any:
        self._log.has_batch_per_replica = True
        return original(rows, replicas * self._run.batch_factor)

    def _on_autocast(self, original: Any, *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(original).bind(*args, **kwargs)
        self._log.uses_autocast |= bool(call.arguments.get("enabled", True))
        if not self._run.allows_autocast:
            call.arguments["enabled"] = False
        original(*call.args, **call.kwargs)

    def _on_given(self, original: Any, strategy: Strategy, /, *args: Any, **options: Any) -> Any:
        result = original(strategy, *args, **options)
        if not isinstance(model := (*args, options.get("model"))[0], nn.Module):
            return result  # It is a loader.
        if strategy.num_replicas != self._run.size:
            self._give_up(
                f"The script chooses its own replicas: it has {strategy.num_replicas} where the "
                f"check started {self._run.size}. Take the strategy from `shoal.auto_strategy()`."
            )
        algorithm = strategy._choose_algorithm(options.get("algorithm"))
        if not isinstance(algorithm, SynchronousSGD):
            self._give_up(
                f"The script trains with {type(algorithm).__name__}, which is not meant to give "
                "one process's answer. Check the loop with `SynchronousSGD` in its place."
            )
        self.models.add(model)
        self._managed.add(model)
        has_batch_norm = any(isinstance(each, compat.BatchNorm) for each in model.modules())
        self._log.has_local_batch_norm |= has_batch_norm and not algorithm.global_batch_norm
        self._log.sums_loss |= algorithm.reduction == "sum"
        self._log.is_prepared |= original.__name__ == "prepare"
        return result

    def _disturb(self, tensor: Tensor) -> None:
        """In the control, change weights in their last bit, as another order of sums would."""
        is_weight = isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
        if self._run.role == "control" and is_weight and not is_lazy(tensor):
            with compat.tracing.unobserved():
                signs = torch.empty(tensor.shape, dtype=torch.int8, device="cpu")
                signs = signs.random_(-1, 2, generator=self._jitter).to(tensor)
                tensor.data.addcmul_(tensor.data, signs, value=torch.finfo(tensor.dtype).eps)

    # ---- Steps ----

    def on_gradients(self, label: str, gradients: Tensors) -> None:
        self._settle(label, gradients, lambda name: "gradient")

    def on_step(self, weights: Tensors, rates: list[float], is_exact: bool) -> None:
        if self._run.run_on and len(self._log.steps) == self._run.steps:  # It is running on.
            return
        step, exact = self._observer.step, weights if is_exact else {}
        state, step.learning_rates = weights | self.models.tensors(), rates
        self._settle("state", state, lambda name: "weight" if name in exact else "buffer")
        # Early in a warm-up, a wrong rate moves the weights by less than their rounding.
        compared = {RATES: torch.tensor(rates, dtype=torch.float64, device="cpu")} if rates else {}
        self._settle("rates", compared, lambda name: "buffer")

        managed = {id(parameter) for model in self._managed for parameter in model.parameters()}
        step.unmanaged = [name for name, weight in weights.items() if id(weight) not in managed]
        models = map(compat.uncompiled_module, self._managed)
        found = (compat.hooks.attached(model, DistributedModel) for model in models)
        distributed = [each for each in found if each is not None]
        self._log.vouched = sorted(kind.__name__ for each in distributed for kind in each.row_wise)
        if divided := [each.report.work().divided_share for each in distributed]:
            self._log.divided_share = sum(divided) / len(divided)
        self._log.idle_optimizers = len(self._optimizers.idle)
        self._log.steps.append(step)
        self._observer.step = Step()
        self._log.write(self._run, self._rank)
        is_waiting = self._optimizers.idle and self._run.role == "reference"  # As in a GAN.
        if len(self._log.steps) >= self._run.steps * (_PATIENCE if is_waiting else 1):
            self._run_on()

    # ---- Recording and comparing ----

    def _settle(self, what: str, tensors: Tensors, kind: Callable[[str], Kind]) -> None:
        moment = f"step-{len(self._log.steps) + 1}-{what}"
        if self._run.role == "reference":
            self._record(moment, tensors, kind)
        elif self._run.role != "unchanged":
            self._compare(moment, tensors, kind)

    def _record(self, moment: str, tensors: Tensors, kind: Callable[[str], Kind]) -> None:
        step, squares = self._observer.step, 0.0
        for name, tensor in tensors.items():
            size = norm(tensor) if tensor.is_floating_point() or tensor.is_complex() else 0.0
            if math.isfinite(size):
                squares += size**2
                step.has_gradient |= size > 0 and kind(name) == "gradient"
            elif kind(name) != "buffer":  # A mask may hold infinities.
                self._give_up(
                    f"On one process the {kind(name)} of `{name}` is not finite at step "
                    f"{len(self._log.steps) + 1}. If the script trains outside the check, the loss "
                    "may need a random mask that is not empty: make the mask in the dataset."
                )
        try:
            self._store.write(moment, tensors, math.sqrt(squares), step.precision)
        except OSError as error:
            self._give_up(
                f"Its tensors could not be recorded: {error}. Lower --steps, or set TMPDIR to a "
                "folder with room for twice the model a step."
            )

    def _compare(self, moment: str, tensors: Tensors, kind: Callable[[str], Kind]) -> None:
        """Then take the reference's, or Adam would blow up the rounding in tiny gradients."""
        if (recording := self._store.read(moment)) is None:
            return
        digests, total_norm, precision = recording
        margin = AS_LARGE if self._run.role == "control" else 1.0
        for name in tensors | digests:
            found, is_gradient = tensors.get(name), kind(name) == "gradient"
            if (found is None or name not in digests) and not is_gradient:
                continue  # Such as a model that only the chief has.
            rows = compat.sharding.rows_of(found) if compat.sharding.is_shard(found) else None
            found = found if rows is None else own_part(found)
            if found is not None and digests.get(name) == digest(found):
                self._disturb(found)
                continue
            expected = self._store.load(digests[name]) if name in digests else None
            if rows is not None and expected is not None:  # Each replica answers for its shard.
                expected = expected[rows]
            # No gradient is as good as a zero one.
            ours = torch.zeros_like(cast(Tensor, expected)) if found is None else found
            theirs = torch.zeros_like(ours) if expected is None else expected
            if difference := compare(kind(name), name, ours, theirs, precision, total_norm, margin):
                self._observer.step.differences.append(difference)
            if (ours.shape, ours.layout) == (theirs.shape, theirs.layout):
                # Through `.data`, a graph that holds the tensor stays valid.
                (ours if ours.is_sparse else ours.data).copy_(theirs)
                self._disturb(ours)

    # ---- The end ----

    def _run_on(self) -> None:
        if not self._run.run_on:
            self._stop()
        self._hand_steps.stop()
        timer = threading.Timer(self._run.run_on, self._stop)
        timer.daemon = True
        timer.start()

    def _require_joined(self) -> None:
        """A real job would stop at this only at its end, which the last run may not reach."""
        try:
            if self._run.role == "unchanged":
                launched.require_joined(self._run.size)
        except ShoalError as error:
            self._log.obstacle = str(error)
            self._log.write(self._run, self._rank)

    def _give_up(self, obstacle: str) -> NoReturn:
        self._log.obstacle = obstacle
        self._stop()

    def _stop(self) -> NoReturn:
        """End at once: an exception could be caught, or set off a `finally` that saves a model."""
        self._require_joined()
        self._log.is_done = True
        self._log.write(self._run, self._rank)
        deadline = time.monotonic() + _PARTING_SECONDS  # The others must not take us for lost.
        while time.monotonic() < deadline and not all(log.is_done for log in read_logs(self._run)):
            time.sleep(0.02)
        os._exit(0)


def main() -> None:
    run, target, *arguments = sys.argv[1:]
    del sys.path[0]  # The working folder, which `-m` put there.
    probe = Probe(Run.from_word(run))
    probe.install()
    try:
        run_as_main(target, arguments)
    except SystemExit as request:
        if request.code:
            raise
    probe.finish()


if __name__ == "__main__":
    main()
