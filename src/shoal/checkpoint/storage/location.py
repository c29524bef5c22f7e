"""The little that checkpoints ask of the disk or object store that holds them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import BinaryIO, ClassVar, Self

Write = Callable[[bytes | memoryview], object]


class ObjectStoreError(OSError):
    """A store has refused or not answered, which says nothing about what it holds."""


class Location(ABC):
    """A file or folder, which need not exist. It is hashable, and prints without credentials.

    Methods raise `OSError`, and `FileNotFoundError` only for what is known to be absent.
    """

    is_remote: ClassVar[bool]  # If so, a file appears all at once, and nothing can be renamed.

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def parent(self) -> Self: ...

    @abstractmethod
    def __truediv__(self, name: str) -> Self: ...

    def resolve(self) -> Self:
        """What all spellings of it have in common."""
        return self

    def is_link(self) -> bool:
        return False

    @abstractmethod
    def identity(self) -> str:
        """What processes that see this very file or folder have in common."""

    def exists(self) -> bool:
        try:
            self.identity()
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    @abstractmethod
    def entries(self) -> Iterator[tuple[str, bool]]:
        """Each name in this folder, and whether it is a plain file. None if there is no folder.

        Raises `CheckpointError` if the disk or bucket itself is missing.
        """

    @abstractmethod
    def size(self) -> int:
        """A file's, in bytes."""

    def read_bytes(self, most: int) -> bytes:
        """Raises `ValueError`, and reads nothing, if it has more than `most` bytes."""
        if (size := self.size()) > most:
            raise ValueError(f"{self.name} has {size} bytes, and the limit is {most}")
        return self._read_all()

    @abstractmethod
    def _read_all(self) -> bytes: ...

    @abstractmethod
    def open(self) -> BinaryIO:
        """A file on this host, which keeps these bytes even if the original is deleted."""

    @abstractmethod
    def make_folder(self) -> None:
        """Make it and those above it, so that it exists even with nothing in it."""

    def make_room(self) -> None:
        """Do only what it takes for files to be written in this folder."""
        self.make_folder()

    @abstractmethod
    def claim(self) -> bool:
        """Create it. False if another has done so first, where that can be told."""

    @abstractmethod
    def write_bytes(self, data: bytes) -> None: ...

    @abstractmethod
    def create(self) -> AbstractContextManager[Write]:
        """To write it once, from front to back. If the block raises, the file is given up."""

    @abstractmethod
    def flush(self) -> None:
        """Have a closed file, or a folder's names, outlast a power cut."""

    def copy_to(self, target: Self) -> None:
        with self.open() as file, target.create() as write:
            while block := file.read(16 << 20):
                write(block)

    def rename(self, target: Self) -> bool:
        """In one go. False, with nothing changed, if that is not possible here."""
        return False

    @abstractmethod
    def unlink(self) -> None:
        """Delete a file, if it exists."""

    @abstractmethod
    def delete(self) -> None:
        """Delete a file or a whole folder, if it exists. Some of it may stay."""
