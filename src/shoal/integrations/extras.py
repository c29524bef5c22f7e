"""The libraries that each integration needs, and one message for any that is missing or unfit."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from importlib.util import find_spec

from shoal.base import environment
from shoal.base.errors import warn_on_chief

_TRANSFORMERS = {"accelerate": "1.3", "transformers": "5.3"}
# For each extra, its packages' oldest versions. The tested range ends with that major version.
OLDEST = {
    "lightning": {"lightning": "2.6"},
    "sentence-transformers": _TRANSFORMERS | {"datasets": "5", "sentence-transformers": "6.3"},
    "transformers": _TRANSFORMERS,
    "trl": _TRANSFORMERS | {"trl": "1.21"},
}
_checked: set[str] = set()  # Packages. One integration imports another.


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Around an integration's imports. A missing or older package is an `ImportError`.

    A newer major version gets only a warning: most still work, and private names have own checks.
    """
    faults, pins, is_fatal = [], [], False
    for package, oldest in OLDEST[extra].items():
        floor, version = _numbers(oldest), _installed(package, oldest)
        is_unfit = version is None or _numbers(version) < floor
        if is_unfit or (_numbers(version or "")[0] > floor[0] and package not in _checked):
            faults.append(f"`{package}` is {version or 'not installed'}")
            pins.append(f'"{package}>={oldest},<{floor[0] + 1}"')
        is_fatal |= is_unfit
    message = (
        f"Shoal's `{extra}` extra {'needs' if is_fatal else 'was tested with'} other packages: "
        f"{' and '.join(faults)}. Run `pip install {' '.join(pins)}`"
    )
    if is_fatal:
        raise ImportError(f"{message}.")
    if faults:
        warn_on_chief(
            f"{message}, or try the script with `shoal check`.", environment.number("RANK", 0)
        )
    _checked.update(OLDEST[extra])
    yield


def _installed(package: str, if_unknown: str) -> str | None:
    if find_spec(package.replace("-", "_")) is None:
        return None
    with suppress(metadata.PackageNotFoundError):  # As for a clone on `PYTHONPATH`.
        return metadata.version(package)
    return if_unknown


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]
