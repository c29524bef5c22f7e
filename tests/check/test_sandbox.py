"""The sandbox, as this user and, where the tests run as root, as an ordinary one."""

import ctypes
import multiprocessing
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from shoal.check import mounts, sandbox
from tests.support.sandboxes import can_sandbox, in_child

pytestmark = pytest.mark.skipif(not can_sandbox(), reason="This system allows no sandbox.")

USER, TEAM = 54321, 54322
PR_SET_DUMPABLE = 4


@pytest.fixture
def top():
    with tempfile.TemporaryDirectory(prefix="odd, name: ") as name:  # Any user may enter it.
        for path in ("work/runs/a/old", "work/notes", "work/volume/.keep", "elsewhere/data"):
            Path(name, path).parent.mkdir(parents=True, exist_ok=True)
            Path(name, path).write_text("mine")
        Path(name, "work/link").symlink_to("../elsewhere")
        shutil.copytree(Path(name, "work/runs"), Path(name, "elsewhere/cache"))
        Path(name, "kept").mkdir()
        yield Path(name)


def contents(top):
    paths = (path for path in top.rglob("*") if "kept" not in path.parts)
    return {
        p: (p.lstat().st_mode, p.lstat().st_mtime_ns, p.is_file() and p.read_bytes()) for p in paths
    }


def become_a_team_member():
    os.setgroups([TEAM]), os.setgid(USER), os.setuid(USER)
    ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 1, 0, 0, 0)  # As after a login.


def do_everything(top):
    assert Path("notes").read_text() == Path("link/data").read_text() == "mine"
    with open("notes", "a") as file:
        file.write(" too")
    assert Path("notes").read_text() == "mine too"
    Path("notes").chmod(0o600)
    torch.save(torch.ones(2), "runs/a/old")
    sandbox.move_across_overlays(os.rename, "runs/a", "renamed")
    assert torch.load("renamed/old").tolist() == [1, 1]
    save_file({"x": torch.ones(2)}, top / "elsewhere/new")
    assert list(load_file("link/new")) == ["x"]
    subprocess.run("echo theirs > volume/.keep && rm link/data", shell=True, check=True)
    shutil.rmtree("link/cache")
    os.mkdir("link/cache")
    assert not os.listdir("link/cache")
    with multiprocessing.get_context("fork").Lock():
        assert torch.ones(2).share_memory_().is_shared()
    (top / "kept/record").write_text("kept")


@pytest.mark.parametrize("layout", ["plain", "a mount inside", "scratch in memory"])
@pytest.mark.parametrize("user", ["this user", "another"])
def test_a_script_sees_its_changes_and_nobody_else_does(top, user, layout, monkeypatch):
    if user == "another" and os.geteuid():
        pytest.skip("Only root can become another user.")
    if layout == "scratch in memory":
        monkeypatch.setattr(sandbox, "_holds_overlays", lambda _: False)

    def work():
        if layout == "a mount inside":
            mounts.enter_namespace()
            mounts.bind(top / "work/volume", top / "work/volume")
        if user == "another":
            become_a_team_member()
        os.chdir(top / "work")
        sandbox.enter_sandbox(scratch, top / "kept")
        do_everything(top)

    with sandbox.scratch_folder() as scratch:
        for path in (scratch, top, *top.rglob("*")) if user == "another" else ():
            os.lchown(path, USER, TEAM if "work" in path.parts else USER)
        before = contents(top)
        in_child(work)
    assert contents(top) == before
    assert (top / "kept/record").read_text() == "kept"
    assert not scratch.exists()


def test_a_folder_that_takes_no_overlay_is_read_only(top, monkeypatch):
    def only_for_the_trial(lower, *others, original=mounts.mount_overlay):
        if scratch not in lower.parents:
            raise OSError("unsupported")
        original(lower, *others)

    def work():
        sandbox.enter_sandbox(scratch, top / "kept")
        assert (top / "work/notes").read_text() == "mine"
        (top / "work/notes").unlink()

    monkeypatch.setattr(mounts, "mount_overlay", only_for_the_trial)
    with sandbox.scratch_folder() as scratch, pytest.raises(OSError, match="Read-only"):
        in_child(work)
