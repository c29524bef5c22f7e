"""The secret by which a job's processes know one another, and the signatures made with it."""

import hmac
import os
import secrets
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

from shoal.base import environment
from shoal.base.errors import ShoalError

SIGNATURE_BYTES = 32
REPAIR = (
    "Set SHOAL_SECRET to the same long, random text on every host; or unset it everywhere, and "
    "copy ~/.shoal/secret from one host to the others."
)
_LONGEST_FILE = 4096


def sign(key: bytes, *parts: bytes | str | int) -> bytes:
    """What only a holder of `key` can compute from `parts`. It can serve as a further key."""
    signature = hmac.new(key, digestmod="sha256")
    for part in parts:
        data = part if isinstance(part, bytes) else str(part).encode()
        signature.update(len(data).to_bytes(8, "little") + data)  # So "a", "b" is not "ab".
    return signature.digest()


def find_secret() -> bytes:
    """`SHOAL_SECRET`, or else what the user's file holds, which is made at its first use."""
    if given := environment.secret():
        return given
    with suppress(OSError):
        if os.path.isabs(home := os.path.expanduser("~")):
            return _read_or_make(Path(home, ".shoal", "secret"))
    # Many containers have no home to write to. This one still serves a job on one host.
    try:
        return _read_or_make(Path(tempfile.gettempdir(), f"shoal-secret-{_user()}"))
    except OSError as error:
        raise ShoalError(f"No file can hold the job's secret: {error}. {REPAIR}") from None


def _user() -> int:
    return os.geteuid() if hasattr(os, "geteuid") else 0


def _read_or_make(path: Path) -> bytes:
    if not path.exists():
        _make(path)
    # Opening a pipe would otherwise wait for its writer.
    with open(os.open(path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0)), "rb") as file:
        status, secret = os.fstat(file.fileno()), (file.read(_LONGEST_FILE + 1) or b"")
    # A home's files need not show our own user id: root's become nobody's over NFS.
    is_ours = path.lstat().st_uid == _user() or not path.parent.stat().st_mode & stat.S_IWOTH
    if os.name == "posix" and (status.st_mode & 0o077 or not is_ours):
        raise ShoalError(
            f"Other users can read or change {path}, which holds your jobs' secret. Delete it, "
            "and a new one is made; or run `chmod 600` on it; or set SHOAL_SECRET."
        )
    if not secret.strip() or len(secret) > _LONGEST_FILE:
        raise ShoalError(
            f"{path} must hold a secret of 1 to {_LONGEST_FILE} bytes. Delete it, and a new one "
            "is made."
        )
    return secret.strip()


def _make(path: Path) -> None:
    """A link appears whole and never replaces a file, even over NFS. So of many, one wins."""
    path.parent.mkdir(0o700, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:  # Its mode is 0600.
        print(secrets.token_hex(32), file=draft, flush=True)
        os.fsync(draft.fileno())
        with suppress(FileExistsError):
            os.link(draft.name, path)
