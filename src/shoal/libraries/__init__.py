"""What other libraries are shown in the whole-batch loop: one process, with the whole batch.

A library that finds `RANK` or a process group acts as it would under DDP. It takes a part of the
rows, or adds up results that are the whole batch's already. `view.py` hides both from it.
"""

from shoal.libraries import view
from shoal.whole.context import Context


def show_one_process(context: Context) -> None:
    """Begin, unless that has been done. It lasts until the strategy is closed."""
    if context.replica.num_replicas > 1 and not context.shows_one_process:
        context.shows_one_process = True
        context.patches.enter_context(view.hiding_the_job())
