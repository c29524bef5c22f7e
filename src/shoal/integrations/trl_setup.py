"""What `Trainer` does for a subclass that is also one of TRL's trainers."""

import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any
from unittest import mock

from shoal import compat
from shoal.base.refusals import refuse
from shoal.compat.trl import LEAVES_OUT_UNLABELLED, PRECOMPUTE
from shoal.integrations.trl_rewards import RewardFunctions
from shoal.whole.boundary import as_plain
from shoal.whole.fused_head import on_own_tokens
from shoal.whole.model import DistributedModel
from shoal.whole.padding.batch import parameters_of

_OTHER_GENERATORS = "use_vllm", "use_transformers_continuous_batching"
_ROLLOUTS = "tools", "environment_factories", "rollout_func"


@contextmanager
def adapting_trl(trainer: Any, replicas: int, skips: bool, given: list[Any]) -> Iterator[None]:
    """Around the `__init__` that is `given` these arguments. It `skips` padding if it may."""
    names = {kind.__module__ for kind in type(trainer).__mro__}
    modules = [sys.modules[name] for name in names if name.startswith("trl.") and replicas > 1]
    for name in _OTHER_GENERATORS if modules else ():
        if any(getattr(each, name, None) is True for each in given):
            raise ValueError(
                f"`{name}` cannot be used on several replicas, as each would generate all the "
                "completions. Leave it out: Shoal divides `generate` by prompt."
            )
    if modules and hasattr(trainer, PRECOMPUTE):
        setattr(trainer, PRECOMPUTE, partial(_precompute, trainer, getattr(trainer, PRECOMPUTE)))
    hooks: Any = {
        "create_model_from_path": _load,
        "add_fused_lm_head": partial(_fuse, trainer, skips),
    }
    with ExitStack() as stack:
        for module, name in [
            (each, name) for each in modules for name in hooks.keys() & vars(each)
        ]:
            hook = partial(hooks[name], getattr(module, name))
            stack.enter_context(mock.patch.object(module, name, hook))
        yield
    if modules and any(getattr(trainer, name, None) for name in _ROLLOUTS):
        refuse(
            "repeated_rollouts",
            "Every replica would run each tool, environment and `rollout_func`. That is right only "
            "if they give the same results each time, and change nothing outside the process. "
            "Otherwise train on one replica.",
        )
    if modules and hasattr(trainer, "reward_funcs"):
        RewardFunctions(trainer)
    if modules and hasattr(trainer, "teacher_models"):
        trainer.compute_loss = partial(_distil, trainer.model, trainer.compute_loss)


def _load(load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Shown one process, TRL would spread each replica's model over all the GPUs."""
    return load(*args, **kwargs | {"device_map": None})


def _precompute(trainer: Any, stock: Callable[..., Any], rows: Any, *args: Any) -> Any:
    """The chief writes a file for all. But rows in memory have a folder in each process."""
    all_write = mock.patch.object(type(trainer.accelerator), "is_main_process", True)
    with nullcontext() if getattr(rows, "cache_files", None) else all_write:
        return stock(rows, *args)


def _fuse(trainer: Any, skips: bool, fuse: Callable[..., None], model: Any, **options: Any) -> None:
    """TRL's fused `forward` runs the backbone, and gives the head's weight to a kernel.

    Its results are all of positions that have a label, so nobody can tell if padding is skipped.
    """
    fuse(model, **options)
    fused, owners = model.forward, (model, trainer.model)  # The second may be PEFT's wrapper.

    def forward(*args: Any, **kwargs: Any) -> Any:
        found = (compat.hooks.attached(each, DistributedModel) for each in owners)
        owner = next(filter(None, found), None) if kwargs.get("fused_lm_head") else None
        if owner is None or owner.context.scope != "whole batch":
            return fused(*args, **kwargs)
        kwargs |= {k: as_plain(v) for k, v in kwargs.items() if k.endswith("labels")}
        with _dividing("trl.kernels.ChunkedLogProbFunction", "trl.trainer.utils", owner, model):
            call = partial(fused, *args, **kwargs)
            return owner.loss_only.at_labels(kwargs, call) if skips else call()

    compat.hooks.replace_forward(model, forward)


def _distil(student: Any, compute_loss: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    kernel = "trl.kernels.chunked_divergence.ChunkedDivergenceFunction"
    owner: Any = compat.hooks.attached(student, DistributedModel)
    with _dividing(kernel, "trl.trainer.distillation_trainer", owner, student):
        return compute_loss(*args, **kwargs)


@contextmanager
def _dividing(name: str, caller: str, owner: DistributedModel, model: Any) -> Iterator[None]:
    """In this block, the module `caller` runs this kernel on a replica's own labelled tokens."""
    kernel = pkgutil.resolve_name(name)
    apply, head = kernel.apply, model.get_output_embeddings()

    def divided(*args: Any) -> Any:
        if owner.context.scope != "whole batch":  # As in a trial.
            return apply(*args)
        given = dict(zip(parameters_of(kernel.forward), args, strict=False))
        return on_own_tokens(owner, head, apply, given)

    leaving_out = mock.patch.object(sys.modules[caller], LEAVES_OUT_UNLABELLED, return_value=True)
    with mock.patch.object(kernel, "apply", divided), leaving_out:
        yield
