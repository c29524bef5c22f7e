"""The error for an integration whose library is not installed."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str, *packages: str) -> Iterator[None]:
    """Around imports: if one of `packages` is missing, say how to install it.

    The packages are by default the one of the extra's name.
    """
    packages = packages or (extra,)
    try:
        yield
    except ModuleNotFoundError as error:
        missing = (error.name or "").partition(".")[0]
        if missing not in packages:
            raise
        raise ModuleNotFoundError(
            f"`shoal.integrations.{extra}` needs the package `{missing}`, which is not installed. "
            f"Run `pip install {' '.join(packages)}`, or in a clone of Shoal "
            f'`pip install ".[{extra}]"`.',
            name=missing,
        ) from error
