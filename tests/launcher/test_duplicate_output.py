import os

import pytest
from torch import nn

import shoal
from shoal.base import duplicate_output
from shoal.launcher import output
from tests.support.harness import execute, script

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
@pytest.mark.extra_for(flags=["--all-output"])
def test_after_distribute_only_the_chiefs_standard_output_shows(flags, tmp_path):
    done = execute("shoal", "run", "-n", 2, *flags, script(tmp_path, TRAIN))
    assert done.returncode == 0, done.stderr
    after = " after" * 20_000
    assert sorted(done.stdout.splitlines()) == [
        "[0] before",
        f"[0] unfinished{after}",
        "[1] before",
        f"[1] unfinished{after if flags else ''}",
    ]
    assert {"[0] on stderr", "[1] on stderr"} <= set(done.stderr.splitlines())


def test_a_marker_that_arrives_in_pieces_is_found(capfd):
    descriptor, thread = output.relay("stdout", "[1] ", is_chief=False)
    for byte in b"kept\n" + duplicate_output.MARKER + b"\ndropped\n":
        os.write(descriptor, bytes([byte]))
    os.close(descriptor)
    thread.join(30)
    assert capfd.readouterr().out == "[1] kept\n"


@pytest.mark.parametrize("watched", ["", "1:2"])
def test_the_marker_goes_nowhere_but_to_the_watched_pipe(watched, capfd, monkeypatch):
    monkeypatch.setenv("SHOAL_WATCHED_PIPE", watched)
    shoal.OneDeviceStrategy("cpu").distribute(nn.Linear(1, 1))
    assert capfd.readouterr().out == ""
