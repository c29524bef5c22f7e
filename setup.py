"""Builds the shared-memory kernel where it can. Without it, Shoal runs on Gloo."""

import sys
from glob import glob

from setuptools import Extension, setup

kernel = Extension(
    "shoal.groups._kernel",
    sources=sorted(glob("src/shoal/groups/kernel/*.c")),
    depends=sorted(glob("src/shoal/groups/kernel/*.h")),
    extra_compile_args=["-std=gnu11", "-O3", "-fno-trapping-math", "-fvisibility=hidden", "-Wall"],
    py_limited_api=True,
    optional=True,
)

setup(
    ext_modules=[kernel] if sys.platform == "linux" else [],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
