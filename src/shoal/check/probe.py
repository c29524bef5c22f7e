"""What each process of a check runs: the script, with its optimizer steps recorded or compared.

Usage: python -m shoal.check.probe FIELD_OF_RUN ... (SCRIPT | -m MODULE) [ARGUMENT ...]
"""

import functools
import inspect
import math
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, cast

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from shoal.algorithms.synchronous_sgd import SynchronousSGD
from shoal.base import compat, compat_tracing, environment
from shoal.base.digests import digest
from shoal.base.optimizers import parameters_of
from shoal.check.comparison import AS_LARGE, Kind, compare, norm
from shoal.check.observer import Models, Observer
from shoal.check.patching import wrap
from shoal.check.records import Log, Role, Run, Step, TensorStore, read_logs
from shoal.checkpoint.checkpointer import Checkpointer
from shoal.launcher.worker import run_as_main
from shoal.strategies import auto, devices, preparing
from shoal.strategies.strategy import Strategy
from shoal.training.prepared import PreparedModel
from shoal.training.replica import Replica
from shoal.whole.model import DistributedModel

_PARTING_SECONDS = 60.0


class Probe:
    """Once installed it stays for the life of the process, which it ends after the last step."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._rank = environment.number("RANK", 0)
        self._log = Log()
        self._store = TensorStore(run.folder)
        self._models = Models(self._on_new_model)
        self._observer = Observer(self._models)
        self._managed: list[PreparedModel] = []
        self._optimizer: Optimizer | None = None  # The outermost that is stepping.
        self._is_inside = False  # Whether that step has got past its hooks.
        self._evaluations = 0  # Of the gradients in this step. A closure may make several.
        self._jitter = torch.Generator().manual_seed(0)

    def install(self) -> None:
        torch.compiler.set_stance("force_eager")  # A compiled kernel would draw unseen.
        wrap(Checkpointer, "save", lambda *_, **__: None)
        wrap(Checkpointer, "restore", lambda *_: 0)  # Or a finished job would take no step.
        wrap(preparing, "new_record", self._on_given_model)
        wrap(Strategy, "prepare", self._on_prepare)
        wrap(Strategy, "distribute", self._on_distribute)
        wrap(torch.autocast, "__init__", self._on_autocast)
        # Several processes would train on the CPU of a Mac, so one must too, to be compared.
        wrap(auto, "device_for_one", lambda _: devices.default_device(0))
        self._hook_every_step()
        self._observer.install()

    def _on_autocast(self, original: Any, *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(original).bind(*args, **kwargs)
        self._log.uses_autocast |= bool(call.arguments.get("enabled", True))
        if not self._run.allows_autocast:
            call.arguments["enabled"] = False
        original(*call.args, **call.kwargs)

    # ---- Models ----

    def _on_given_model(
        self, original: Any, replica: Replica, model: nn.Module, optimizers: Any, algorithm: Any
    ) -> Any:
        if replica.num_replicas != self._run.size:
            self._give_up(
                f"The script chooses its own replicas: it has {replica.num_replicas} where the "
                f"check started {self._run.size}. Take the strategy from `shoal.auto_strategy()`."
            )
        if not isinstance(algorithm, SynchronousSGD):
            self._give_up(
                f"The script trains with {type(algorithm).__name__}, which is not meant to give "
                "one process's answer. Check the loop with `SynchronousSGD` in its place."
            )
        with compat_tracing.unobserved():
            self._models.add(model)
        self._managed.append(record := original(replica, model, optimizers, algorithm))
        return record

    def _on_prepare(
        self, original: Any, strategy: Strategy, model: Any, *optimizers: Any, **options: Any
    ) -> Any:
        result = original(strategy, model, *optimizers, **options)
        self._log.is_prepared = True
        self._note_options(model, options.get("algorithm"))
        return result

    def _on_distribute(self, original: Any, strategy: Strategy, thing: Any, **options: Any) -> Any:
        result = original(strategy, thing, **options)
        self._note_options(thing, options.get("algorithm"))
        return result

    def _note_options(self, model: Any, algorithm: Any) -> None:
        if isinstance(algorithm, SynchronousSGD) and isinstance(model, nn.Module):
            has_batch_norm = any(isinstance(each, compat.BatchNorm) for each in model.modules())
            self._log.has_local_batch_norm |= has_batch_norm and not algorithm.global_batch_norm
            self._log.sums_loss |= algorithm.reduction == "sum"

    def _on_new_model(self, model: nn.Module) -> None:
        for parameter in model.parameters():
            self._disturb(parameter)

    def _disturb(self, tensor: Tensor) -> None:
        """In the control, change weights in their last bit, as another order of sums would."""
        is_weight = isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
        if self._run.role == "control" and is_weight and not is_lazy(tensor):
            signs = torch.randint(
                -1, 2, tensor.shape, generator=self._jitter, dtype=torch.int8, device="cpu"
            )
            tensor.data.addcmul_(tensor.data, signs.to(tensor), value=torch.finfo(tensor.dtype).eps)

    # ---- Steps ----

    def _hook_every_step(self) -> None:
        """Torch's hooks cannot be ordered, and gradients are final only after Shoal's has run."""
        with_hooks = Optimizer.profile_hook_step

        def hook_step(step: Callable[..., Any]) -> Callable[..., Any]:
            inner = functools.wraps(step)(lambda *a, **k: self._inside_hooks(step, *a, **k))
            hooked = with_hooks(inner)
            return functools.wraps(step)(lambda *a, **k: self._outside_hooks(hooked, *a, **k))

        Optimizer.profile_hook_step = staticmethod(hook_step)  # type: ignore[method-assign,assignment]

    def _outside_hooks(self, step: Any, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        if self._optimizer is not None:  # One optimizer is made of another.
            return step(optimizer, *args, **kwargs)
        self._optimizer, self._evaluations, self._is_inside = optimizer, 0, False
        try:
            result = step(optimizer, *args, **kwargs)
            with compat_tracing.unobserved(), torch.no_grad():
                self._after_step(optimizer)
            return result
        finally:
            self._optimizer = None

    def _inside_hooks(self, step: Any, target: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_inside:
            return step(target, *args, **kwargs)
        self._is_inside = True
        closure = args[0] if args else kwargs.get("closure")
        if not callable(closure):
            self._on_gradients()
            return step(target, *args, **kwargs)

        def evaluate() -> Any:
            loss = closure()
            self._on_gradients()
            return loss

        if args:
            return step(target, evaluate, *args[1:], **kwargs)
        return step(target, **kwargs | {"closure": evaluate})

    def _on_gradients(self) -> None:
        assert self._optimizer is not None
        self._evaluations += 1
        with compat_tracing.unobserved(), torch.no_grad():
            weights = self._weights_of(self._optimizer)
            gradients = {name: w.grad for name, w in weights.items() if w.grad is not None}
            self._settle(f"gradients-{self._evaluations}", gradients, lambda name: "gradient")

    def _after_step(self, optimizer: Optimizer) -> None:
        step, weights = self._observer.step, self._weights_of(optimizer)
        # A line search also goes by the loss, so its rounding reaches the weights.
        exact = weights if self._evaluations == 1 else {}
        state = weights | self._models.tensors()
        self._settle("state", state, lambda name: "weight" if name in exact else "buffer")

        models = [model for record in self._managed if (model := record.model()) is not None]
        managed = {id(parameter) for model in models for parameter in model.parameters()}
        step.unmanaged = [name for name, weight in weights.items() if id(weight) not in managed]
        step.learning_rates = [float(group.get("lr") or 0) for group in optimizer.param_groups]
        found = (compat.attached(compat.uncompiled_module(m), DistributedModel) for m in models)
        distributed = [each for each in found if each is not None]
        self._log.vouched = [kind.__name__ for each in distributed for kind in each.row_wise]
        if shares := [each.report.work().divided_share for each in distributed]:
            self._log.divided_share = sum(shares) / len(shares)
        self._log.steps.append(step)
        self._observer.step = Step()
        self._log.write(self._run, self._rank)
        if len(self._log.steps) == self._run.steps:
            self._stop()

    def _weights_of(self, optimizer: Optimizer) -> dict[str, Tensor]:
        names = {id(tensor): name for name, tensor in self._models.tensors().items()}
        return {
            names.get(id(weight), f"{type(optimizer).__name__}.params[{index}]"): weight
            for index, weight in enumerate(parameters_of(optimizer))
        }

    # ---- Recording and comparing ----

    def _settle(self, what: str, tensors: dict[str, Tensor], kind: Callable[[str], Kind]) -> None:
        moment = f"step-{len(self._log.steps) + 1}-{what}"
        if self._run.role == "reference":
            self._record(moment, tensors, kind)
        else:
            self._compare_and_adopt(moment, tensors, kind)

    def _record(self, moment: str, tensors: dict[str, Tensor], kind: Callable[[str], Kind]) -> None:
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

    def _compare_and_adopt(
        self, moment: str, tensors: dict[str, Tensor], kind: Callable[[str], Kind]
    ) -> None:
        """Taking the reference's gradients keeps Adam from blowing up the rounding in tiny ones."""
        if (recording := self._store.read(moment)) is None:
            return
        digests, total_norm, precision = recording
        margin = AS_LARGE if self._run.role == "control" else 1.0
        for name in tensors | digests:
            found, is_gradient = tensors.get(name), kind(name) == "gradient"
            if (found is None or name not in digests) and not is_gradient:
                continue  # Such as a model that only the chief has.
            if found is not None and digests.get(name) == digest(found):
                self._disturb(found)
                continue
            expected = self._store.load(digests[name]) if name in digests else None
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

    def _give_up(self, obstacle: str) -> NoReturn:
        self._log.obstacle = obstacle
        self._stop()

    def _stop(self) -> NoReturn:
        """End at once: an exception could be caught, or set off a `finally` that saves a model."""
        self._log.is_done = True
        self._log.write(self._run, self._rank)
        deadline = time.monotonic() + _PARTING_SECONDS  # The others must not take us for lost.
        while time.monotonic() < deadline and not all(log.is_done for log in read_logs(self._run)):
            time.sleep(0.02)
        os._exit(0)


def main() -> None:
    folder, role, size, steps, autocast, target, *arguments = sys.argv[1:]
    del sys.path[0]  # The working folder, which `-m` put there.
    Probe(Run(Path(folder), cast(Role, role), int(size), int(steps), autocast == "True")).install()
    run_as_main(target, arguments)


if __name__ == "__main__":
    main()
