"""Builds the C kernels where it can. Without them, Shoal runs on Gloo and on torch's operators."""

import sys
from glob import glob

from setuptools import Extension, setup

FLAGS = ["-std=gnu11", "-O3", "-fno-trapping-math", "-fvisibility=hidden", "-Wall"]


def extension(package: str, name: str, *flags: str) -> Extension:
    return Extension(
        f"shoal.{package}.{name}",
        sources=sorted(glob(f"src/shoal/{package.replace('.', '/')}/kernel/*.c")),
        depends=sorted(glob("src/shoal/**/kernel/*.h", recursive=True)),
        extra_compile_args=[*FLAGS, *flags],
        py_limited_api=True,
        optional=True,
    )


kernels = [
    extension("groups", "_kernel"),
    # The first two let sums and square roots be vectorised. The last shortens the build.
    extension("step.batch_norm", "_batch_norm", "-fopenmp-simd", "-fno-math-errno", "-g0"),
    extension("state", "_addresses", "-g0"),
    extension("whole", "_twister", "-g0"),
    extension("whole.files", "_lookout", "-g0"),
]

setup(
    ext_modules=kernels if sys.platform == "linux" else [],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
