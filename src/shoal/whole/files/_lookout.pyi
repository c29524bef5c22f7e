from collections.abc import Callable

def watch(report: Callable[[bytes], None] | None, /) -> None:
    """Report each path that compiled code on this thread, the main one, opens for writing."""

def cover_new_libraries() -> None:
    """Watch also the libraries that have been loaded since."""
