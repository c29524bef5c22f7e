"""A view of torch's store, which anyone can write to, that believes only holders of a key."""

import hmac
from datetime import timedelta
from typing import final

import torch.distributed as dist

from shoal.base.errors import ShoalError
from shoal.cluster.secret import SIGNATURE_BYTES, sign


@final
class SignedStore(dist.Store):
    """Only a holder of `key` can work out where an entry goes in `plain`, or sign its value.

    So what others write goes unread, unless they copy an entry's place. Reading that one raises
    `ShoalError`. Gloo can use this as its store, for as long as Python holds it too.
    """

    def __init__(self, plain: dist.Store, key: bytes) -> None:
        super().__init__()
        self.plain = plain
        self.key = key

    def within(self, name: str) -> "SignedStore":
        """A store with entries, and a key, of its own."""
        return SignedStore(self.plain, sign(self.key, "within", name))

    def clone(self) -> "SignedStore":
        return SignedStore(self.plain.clone(), self.key)  # type: ignore[attr-defined]

    def unsigned(self) -> dist.Store:
        """For NCCL, whose threads use a store even while Python exits, and so cannot call ours."""
        return dist.PrefixStore(self._place("unsigned"), self.plain)

    def set(self, name: str, value: bytes | str) -> None:
        data = value.encode() if isinstance(value, str) else value
        signed = sign(self.key, "value", name, data) + data
        self.plain.set(self._place(name), signed)  # type: ignore[arg-type]

    def get(self, name: str) -> bytes:
        return self.multi_get([name])[0]

    def multi_get(self, names: list[str]) -> list[bytes]:
        entries = self.plain.multi_get([*map(self._place, names)])
        return [*map(self._verified, names, entries)]

    def check(self, names: list[str]) -> bool:
        """Whether all of them are set."""
        return self.plain.check([*map(self._place, names)]) and bool(self.multi_get(names))

    def wait(self, names: list[str], timeout: timedelta | None = None) -> None:
        self.plain.wait([*map(self._place, names)], *([timeout] if timeout else []))

    def _place(self, name: str) -> str:
        return f"shoal/{sign(self.key, 'place', name)[:16].hex()}"

    def _verified(self, name: str, entry: bytes) -> bytes:
        signature, value = entry[:SIGNATURE_BYTES], entry[SIGNATURE_BYTES:]
        if not hmac.compare_digest(signature, sign(self.key, "value", name, value)):
            raise ShoalError(
                "A process without the job's secret has overwritten an entry of the job's store. "
                "Keep others away from MASTER_PORT, with a firewall or a private network."
            )
        return value
