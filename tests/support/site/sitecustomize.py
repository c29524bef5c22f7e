"""Run by every Python that the tests start. Collecting garbage among torch's modules, as they are
imported and at exit, would take a third of the suite's time."""

import atexit
import gc

gc.set_threshold(20_000)
atexit.register(gc.freeze)
