"""Files as one process would leave them, though every replica runs the script.

A change that replicas all ask for is made once on each disk, by the first replica there: its
*writer*. Nobody reads a path before the writer has come to the same read. `hooks.py` and
`programs.py` catch the calls, `rules.py` decides, `journal.py` carries the news, and `names.py`
says which calls are alike. `kernel/` notices what compiled code writes.
"""

from contextlib import ExitStack

from shoal.whole.context import Context
from shoal.whole.files import hooks
from shoal.whole.files.journal import Journal
from shoal.whole.files.rules import Files

_latest = ExitStack()


def watch(context: Context) -> None:
    """Begin, unless that has been done. Every replica calls this. It lasts until `close`."""
    group = context.replica.group
    if group.size > 1 and context.journal is None:
        _latest.close()  # A process has one `open`, so the latest strategy takes it over.
        _latest.push(context.files)
        journal = context.journal = Journal(group)
        context.files.callback(journal.close)
        files = Files(context, journal)
        files.adopt_open_files()
        hooks.install(files, context.files)
