"""Compiling the simulation, once for each version of its source and of torch."""

import fcntl
import functools
import hashlib
import os
import shutil
import subprocess
from pathlib import Path

import torch

SOURCES = Path(__file__).parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shoal-tests"


class Unavailable(Exception):
    """The simulation cannot be built here. The message says why."""


@functools.cache
def library():
    """The path of the compiled simulation."""
    if torch.backends.cuda.is_built():
        raise Unavailable(f"torch {torch.__version__} has CUDA kernels of its own")
    compiler = shutil.which(os.environ.get("CXX", "c++"))
    if compiler is None:
        raise Unavailable("there is no C++ compiler")
    sources = [SOURCES / "device.cpp", *sorted(SOURCES.glob("*.h"))]
    key = hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:16]
    path = CACHE / f"cuda-{torch.__version__}-{key}.so"
    CACHE.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Other workers of pytest wait for the first.
        if not path.exists():
            _compile(compiler, sources[0], path)
    return path


def _compile(compiler, source, path):
    root, partial = Path(torch.__file__).parent, path.with_suffix(".partial")
    # Parsing the headers takes most of the time, so -O1 adds a second, and the tests win it back.
    flags = ["-std=c++20", "-O1", "-w", "-shared", "-fPIC", f"-I{root}/include"]
    links = [f"-L{root}/lib", "-ltorch_cpu", "-lc10"]
    done = subprocess.run(
        [compiler, *flags, source, *links, "-o", partial], capture_output=True, text=True
    )
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "error" in line]
        raise Unavailable(f"it does not build against torch {torch.__version__}: {errors[:3]}")
    partial.rename(path)
