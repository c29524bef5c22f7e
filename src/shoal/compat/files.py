"""The private names through which libraries open files."""

import logging
from collections.abc import Callable
from typing import Any

# These hand a path to compiled code, which Python's own `open` never sees.
TORCH_WRITER = "torch.serialization._open_zipfile_writer"
SAVERS = (
    "safetensors.torch.serialize_file safetensors.numpy.serialize_file "
    "torch._C.ScriptModule.save torch._C.ScriptFunction.save"
)
HDF5_OPENER = "h5py._hl.files.make_fid"

LIBRARY_LOADERS = "_imp.create_dynamic ctypes._dlopen"


def rebind_log_files(opener: Callable[..., Any]) -> None:
    """A `FileHandler` keeps the `open` of the time when it was made, for opening its file later."""
    for reference in logging._handlerList:  # type: ignore[attr-defined]
        if isinstance(handler := reference(), logging.FileHandler):
            handler._builtin_open = opener  # type: ignore[attr-defined]
