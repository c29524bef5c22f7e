"""Cloud stores in memory, each with the habits that its fsspec driver's source shows."""

import asyncio
from typing import ClassVar

from fsspec import AbstractFileSystem
from fsspec.asyn import AsyncFileSystem
from fsspec.spec import AbstractBufferedFile


class _Upload(AbstractBufferedFile):
    def _upload_chunk(self, final=False):
        if final:
            self.fs.pipe_file(self.path, self.buffer.getvalue())
        return final


class Bucket(AbstractFileSystem):
    """The only one is called "bucket". Tests give each class its own `objects` and `folders`."""

    objects: ClassVar[dict]
    folders: ClassVar[set]  # In a hierarchical bucket these outlive their objects.

    def ls(self, path, detail=True):
        if path.partition("/")[0] != "bucket":
            raise FileNotFoundError(path)
        inside = [key for key in [*self.objects, *self.folders] if key.rpartition("/")[0] == path]
        return [self.info(key) for key in inside or ([] if path == "bucket" else [path])]

    def info(self, path):
        if path in self.objects:
            return {"name": path, "type": "file", "size": len(self.objects[path])}
        if path in self.folders:
            return {"name": path, "type": "directory", "size": 0}
        raise FileNotFoundError(path)

    def cat_file(self, path, start=None, end=None):
        self.info(path)
        return self.objects[path][start:end]

    def pipe_file(self, path, value, mode="overwrite"):
        if mode == "create" and path in self.objects:
            raise FileExistsError(path)
        self.objects[path] = value
        while "/" in (path := path.rpartition("/")[0]):
            self.folders.add(path)

    def _open(self, path, mode, **_):
        return _Upload(self, path, mode)

    def rm_file(self, path):
        if self.objects.pop(path, None) is None:
            raise FileNotFoundError(path)

    def remove_folder(self, path):
        if any(key.startswith(f"{path}/") for key in [*self.objects, *self.folders]):
            raise OSError(f"{path} is not empty")
        self.folders.remove(path)


class Google(Bucket):
    """As gcsfs, for a user who has rights to objects, and none to read the bucket's settings."""

    protocol = "gs"
    may_list_bucket = True
    rmdir = Bucket.remove_folder

    def ls(self, path, detail=True):
        if path == "bucket" and not self.may_list_bucket:
            raise OSError(f"Forbidden: b/{path}/o")
        return super().ls(path)

    def info(self, path):
        if "/" not in path and self.ls(path):
            return {"name": path, "type": "directory", "size": 0}
        return super().info(path)

    def cp_file(self, source, target):
        self.pipe_file(target, self.cat_file(source))


class Azure(Bucket):
    """As adlfs, whose `rmdir` is only for containers. Its server is slow to copy."""

    protocol = "az"

    def info(self, path):
        return {"name": path, "type": "directory"} if path == "bucket" else super().info(path)

    def rm_file(self, path):
        self.remove_folder(path) if path in self.folders else super().rm_file(path)

    def cp_file(self, source, target):
        self.pipe_file(target, b"")  # What a copy is while pending, and stays if its source goes.


class Concurrent(AsyncFileSystem):
    """One object of the bytes 0 to 99, behind fsspec's own machinery for cloud stores."""

    protocol = "concurrent"
    waiting = most_waiting = 0
    fails_at = None

    async def _info(self, path):
        return {"name": path, "type": "file", "size": 100}

    async def _cat_file(self, path, start=None, end=None):
        self.waiting += 1
        self.most_waiting = max(self.most_waiting, self.waiting)
        for _ in range(100 - start):  # Later blocks arrive first.
            await asyncio.sleep(0)
        self.waiting -= 1
        if start == self.fails_at:
            raise ConnectionError("reset")
        return bytes(range(start, end))
