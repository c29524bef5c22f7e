"""A folder is refused to a second job while its holder lives, on a disk and on a store alike."""

import json
import os
import shutil
import signal
import socket
import time

import pytest

import shoal
from shoal.checkpoint.format import files
from shoal.checkpoint.storage import lease
from tests.support.harness import Died, assert_all_raised, attempt, run
from tests.support.resumable import counting, go_on, steps_in
from tests.support.stores import SharedStore

ELSEWHERE = {"host": "elsewhere", "pid": 7}


@pytest.fixture
def one():
    return shoal.OneDeviceStrategy("cpu")


@pytest.fixture(params=["shared://", ""], ids=["store", "disk"])
def url(request, tmp_path, monkeypatch):
    SharedStore.register()
    monkeypatch.setattr(lease, "PATIENCE_SECONDS", 0.1)
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.05)
    return f"{request.param}{tmp_path}"


def move_to(host):
    """For a process of another job."""
    SharedStore.register()
    lease.PATIENCE_SECONDS = 0.1
    if host == "elsewhere":
        socket.gethostname = lambda: host


@pytest.mark.parametrize("host", ["elsewhere", "here"])
def test_a_second_job_is_refused_while_the_holder_lives(host, one, url, tmp_path):
    def second(strategy):
        move_to(host)
        go_on(strategy, url, 5)

    _, save, _ = counting(one, url, [1])
    assert_all_raised(attempt(1, second), shoal.CheckpointError, f"(process {os.getpid()} on")
    save(2)
    one.close()
    run(1, second)
    assert steps_in(tmp_path) == [1, 2, 5]


@pytest.mark.parametrize("host", ["elsewhere", "here"])
def test_a_job_that_was_killed_does_not_lock_out_its_restart(host, one, url, tmp_path, monkeypatch):
    def killed(strategy):
        move_to(host)
        holder = counting(strategy, url, [1])
        signal.raise_signal(signal.SIGKILL)
        return holder

    assert_all_raised(attempt(1, killed), Died)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.2 if host == "elsewhere" else 3600)
    go_on(one, url, 2)
    assert steps_in(tmp_path) == [1, 2]


@pytest.mark.parametrize(
    "note", [json.dumps(ELSEWHERE | {"renewed": 1.0}), "", "[" * 1000, "[1]", " " * 100_000]
)
def test_a_note_that_is_very_old_or_unreadable_holds_nothing(note, one, url, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 3600)
    (tmp_path / ".lock").write_text(note)
    counting(one, url, [1])
    assert steps_in(tmp_path) == [1]


def test_a_holder_that_never_renews_is_not_taken_for_dead(one, url, tmp_path):
    (tmp_path / ".lock").write_text(json.dumps(ELSEWHERE | {"started": time.time()}))
    with pytest.raises(shoal.CheckpointError, match=r"process 7 on elsewhere.*delete .*\.lock"):
        counting(one, url, [1])


def test_a_holder_that_has_lost_the_folder_commits_no_more(one, url, tmp_path, monkeypatch):
    def take_over(*args, write=files.write):
        (tmp_path / ".lock").write_text(json.dumps(ELSEWHERE))
        return write(*args)

    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 600)
    _, save, restore = counting(one, url, [1], keep=1)
    monkeypatch.setattr(files, "write", take_over)
    monkeypatch.setattr(lease, "PATIENCE_SECONDS", 0)
    with pytest.raises(shoal.CheckpointError, match="process 7 on elsewhere"):
        save(2)
    assert restore() == (1, 1)
    one.close()
    assert (tmp_path / ".lock").exists()


def test_a_copy_of_a_held_folder_is_free(one, tmp_path):
    def second(strategy):
        lease.EXPIRY_SECONDS = 0.1
        go_on(strategy, tmp_path / "copy", 2)

    holder = counting(one, tmp_path / "run", [1])
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    run(1, second)
    assert steps_in(tmp_path / "copy") == [1, 2]
    del holder
