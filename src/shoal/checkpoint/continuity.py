"""Refusing a script that its launcher has started again, but that has lost what it had saved.

It would train from the start each time, and after a resize would do so for ever. No folder can
show that, since the script now looks in another. So the launcher remembers the step in each folder.
"""

from shoal.base.errors import NotResumedError
from shoal.cluster.mailbox import Mailbox

_restored: dict[str, int] = {}  # The step that this process has taken from each folder.
_saved: dict[str, int | None] = {}  # And left in each that the job would resume from, if any yet.


def note_restored(folder: str, step: int | None) -> None:
    if step is not None:
        _restored[folder] = step


def begin_saving(folder: str, rank: int) -> None:
    """Call this at the first `save` to a folder that the job would resume from.

    One that earlier workers saved to must have been restored. A new one may serve the script's next
    phase, but only once the last of theirs has been restored.
    """
    if (mailbox := Mailbox.of_launcher()) is None or folder in _saved:
        return
    earlier = mailbox.earlier_saves()
    owed = folder if folder in earlier else next(reversed(earlier), folder)
    step = earlier.get(owed)
    # The step may also have come from a copy of that folder, or by way of a link.
    if step is not None and owed not in _restored and step not in _restored.values():
        now = "it has not restored that" if owed == folder else f"it now saves to {folder}"
        raise NotResumedError(
            f"The job saved step {step} in {owed} before the script started again, but {now}, so "
            "those steps would be lost. Begin with `step = checkpointer.restore()`, on a folder "
            "that lasts and is the same at every start: not one from the clock, `mkdtemp` or "
            "`memory://`. For a new one in each job, name it by TORCHELASTIC_RUN_ID."
        )
    _saved[folder] = None
    mailbox.tell_saves(rank, _saved)


def note_saved(folder: str, step: int, rank: int) -> None:
    """Call this once the step is whole."""
    if folder in _saved and (mailbox := Mailbox.of_launcher()):
        _saved[folder] = step
        mailbox.tell_saves(rank, _saved)
