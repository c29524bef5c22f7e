"""Run by every Python that the tests start. Collecting garbage among torch's modules, as they are
imported and at exit, would take a third of the suite's time."""

import atexit
import gc
import sys

gc.set_threshold(20_000)
# Triton, which comes with torch's CUDA builds, reports what was never collected as leaks.
atexit.register(lambda: "triton" in sys.modules or gc.freeze())
