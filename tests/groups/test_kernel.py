import mmap
import os
import subprocess
import sys
import sysconfig
from array import array

import pytest

from shoal.groups import _kernel
from tests.support.harness import ROOT
from tests.support.kernel_stress import BROADCAST, REDUCE, REDUCE_SCATTER

pytestmark = pytest.mark.slow

# Set it to some tens of thousands for a long run, with `--timeout 0`.
ITERATIONS = os.environ.get("KERNEL_STRESS_ITERATIONS", "60")


def stress(folder, **environment):
    words = [sys.executable, ROOT / "tests/support/kernel_stress.py", folder, ITERATIONS]
    result = subprocess.run(words, env=os.environ | environment, capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "ok\n", "")


def test_the_installed_kernel_survives_a_randomised_run():
    stress(os.path.dirname(_kernel.__file__))


@pytest.mark.extra
def test_the_kernel_is_clean_under_address_and_undefined_behaviour_sanitizers(tmp_path):
    flags = "-std=gnu11 -O1 -g -shared -fPIC -Wall -Wextra -Werror -fsanitize=address,undefined"
    sources = sorted((ROOT / "src/shoal/groups/kernel").glob("*.c"))
    include = f"-isystem{sysconfig.get_path('include')}"
    subprocess.run(
        ["gcc", *flags.split(), include, *sources, "-o", tmp_path / "_kernel.so"], check=True
    )
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    stress(tmp_path, LD_PRELOAD=runtime, ASAN_OPTIONS="detect_leaks=0", PYTHONMALLOC="malloc")


def test_the_kernel_refuses_arguments_that_would_corrupt_memory():
    region, call = mmap.mmap(-1, _kernel.region_bytes(2)), (0, "a test")
    with pytest.raises(ValueError, match="do not fit"):
        _kernel.Channel(region, 0, 3, 0, None)
    channel = _kernel.Channel(region, 0, 2, 0, None)
    with pytest.raises(ValueError, match="too long"):
        channel.all_gather(call, bytes(_kernel.PAYLOAD_BYTES + 1))
    for kind, segments, dtype, phrase in [
        (REDUCE, [0, 4, 0], 0, "no memory"),
        (BROADCAST, [0, 0, 2], 0, "no such root"),
        (REDUCE_SCATTER, [8, 4, 0, 8, 4, 0], 0, "as much for each rank"),
        (REDUCE, [], 99, "no op"),
    ]:
        with pytest.raises(ValueError, match=phrase):
            channel.run(call, kind, array("Q", segments).tobytes(), dtype, 0)
