import os

import pytest
from torch import nn

import shoal
from tests.support.harness import script
from tests.support.launchers import shoal_run

pytestmark = pytest.mark.slow

TRAIN = """
    import sys, torch, shoal
    print("before")
    print("unfinished", end="")
    shoal.distribute(torch.nn.Linear(1, 1))
    print(" after" * 20_000)
    print("on stderr", file=sys.stderr)
    """


@pytest.mark.parametrize("flags", [[], ["--all-output"]])
def test_after_distribute_only_the_chiefs_standard_output_shows(flags, tmp_path):
    done = shoal_run("-n", 2, *flags, script(tmp_path, TRAIN))
    assert done.returncode == 0, done.stderr
    after = " after" * 20_000
    assert sorted(done.stdout.splitlines()) == [
        "[0] before",
        f"[0] unfinished{after}",
        "[1] before",
        f"[1] unfinished{after if flags else ''}",
    ]
    assert {"[0] on stderr", "[1] on stderr"} <= set(done.stderr.splitlines())


@pytest.mark.parametrize("watched", ["", "1:2"])
def test_no_output_is_dropped_but_that_to_the_watched_pipe(watched, capfd, monkeypatch):
    monkeypatch.setenv("SHOAL_WATCHED_PIPE", watched)
    shoal.OneDeviceStrategy("cpu").distribute(nn.Linear(1, 1))
    os.write(1, b"kept")
    assert capfd.readouterr().out == "kept"
