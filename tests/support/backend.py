"""Running a test's function on each rank of a "shoal" process group."""

import warnings

import torch
import torch.distributed as dist

from tests.support.harness import outcomes, unless_failed

LATE = 0.1  # Long enough for the others' asynchronous calls to go to the background.


def attempt(n, fn, **options):
    """What `fn(rank)` returned or raised on each rank."""

    def rank():
        warnings.simplefilter("ignore", FutureWarning)  # The names that 2.9 knows are deprecated.
        dist.init_process_group("shoal")
        return fn(dist.get_rank())

    return outcomes(n, rank, **options)


def run(n, fn, **options):
    return unless_failed(attempt(n, fn, **options))


def assert_as_on_gloo(fn, n=2, **options):
    """`fn(group)` returns the same tensors on the "shoal" group as on a Gloo group."""

    def check(rank):
        expected = fn(dist.new_group(backend="gloo"))
        torch.testing.assert_close(fn(dist.group.WORLD), expected, rtol=0, atol=0)

    run(n, check, **options)


def carriers(fn):
    """The collectives that `torch.profiler` sees in `fn()`, as in "gloo:all_reduce"."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        fn()
    return [event.name for event in profile.events() if event.name.startswith(("shoal:", "gloo:"))]
