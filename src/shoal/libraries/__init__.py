"""What other libraries are shown in the whole-batch loop: one process, with the whole batch.

A library that finds `RANK` or a process group acts as it would under DDP. It takes a part of the
rows, or adds up results that are the whole batch's already. `view.py` hides both from it, and
`accelerate.py` answers for Accelerate, which keeps a state of its own.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import wrapt

from shoal.libraries import accelerate, transformers, view
from shoal.whole import files
from shoal.whole.context import Context

_ADOPTERS: dict[str, Callable[[Any, Context], None]] = {
    "accelerate": accelerate.adopt,
    "transformers.training_args": transformers.adopt_arguments,
    "transformers.trainer": transformers.adopt_trainer,
}
_latest = ExitStack()


def show_one_process(context: Context, is_for_trainer: bool = False) -> None:
    """Begin, unless that has been done. Every replica calls this. It lasts until `close`.

    A trainer's batch is given for each device, so its script is right to have counted the replicas.
    """
    if context.replica.num_replicas > 1 and not context.shows_one_process:
        if is_for_trainer:
            context.has_guards = True  # Its arguments may have said who the chief is.
        else:
            accelerate.require_unused(context)
        files.watch(context)
        context.shows_one_process = True
        _begin(context)


@contextmanager
def showing_the_job(context: Context) -> Iterator[None]:
    """Lift it for a while, as to run a library's own DDP beside Shoal."""
    context.patches.close()
    try:
        yield
    finally:
        if context.shows_one_process:
            _begin(context)


def _begin(context: Context) -> None:
    _latest.close()  # A process has one Accelerate, so the latest strategy takes it over.
    _latest.push(context.patches)
    context.patches.enter_context(view.hiding_the_job())
    waiting = [context]  # A hook runs now or at the import, and cannot be taken back.
    context.patches.callback(waiting.clear)

    def adopt(module: Any) -> None:
        for each in waiting:
            _ADOPTERS[module.__name__](module, each)

    for name in _ADOPTERS:
        wrapt.register_post_import_hook(adopt, name)
