"""Folders where nothing can be renamed: fsspec URLs, and mounts. `make test-s3` has a real one."""

import errno
import importlib
import itertools
import json
import os
import re
import shutil
import stat
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from safetensors.torch import load, load_file

import shoal
from shoal.checkpoint.folder import Folder, Replay
from shoal.checkpoint.format import files
from shoal.checkpoint.format.files import OpenCheckpoint
from shoal.checkpoint.format.records import Checkpoint, Record
from shoal.checkpoint.storage import lease, object_store
from shoal.checkpoint.storage.disk import DiskPath
from shoal.checkpoint.storage.driver import Driver
from shoal.checkpoint.storage.urls import locate
from shoal.tensors.digests import digest
from tests.support import buckets, stores
from tests.support.harness import ROOT, outcomes, run, unless_failed
from tests.support.resumable import counting, steps_in, train
from tests.support.stores import SharedStore, named, stored
from tests.support.strategies import cpus

URL = "memory://run"


@pytest.fixture
def one():
    return shoal.OneDeviceStrategy("cpu")


@pytest.fixture(autouse=True)
def memory(monkeypatch):
    monkeypatch.setattr(MemoryFileSystem, "store", {})
    monkeypatch.setattr(MemoryFileSystem, "pseudo_dirs", [""])
    return fsspec.filesystem("memory")


@pytest.fixture(params=["store", "mount"])
def url(request, tmp_path, monkeypatch):
    if request.param == "store":
        return URL
    stores.refuse_renames(monkeypatch)
    fsync = os.fsync

    def flush_no_folder(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", flush_no_folder)
    return str(tmp_path)


def before_each(patch, owner, names, action):
    def preceded(method):
        return lambda *args, **options: (action(), method(*args, **options))[1]

    for name in names:
        patch.setattr(owner, name, preceded(getattr(owner, name)))


# ---- What any folder does ----


def test_it_keeps_the_last_few_and_saves_a_step_again(one, url):
    stores.check_keeping_and_saving_again(one, url)


def test_damage_is_reported_and_set_aside(one, url, caplog):
    stores.check_damage(one, url, caplog)


def test_the_best_model_follows_a_job_that_resumes(one, url):
    stores.check_the_best_model(one, url)


def test_steps_are_copied_between_a_disk_and_a_store(memory, tmp_path, monkeypatch):
    monkeypatch.setattr(object_store, "_BLOCK_BYTES", 1000)
    released = ROOT / "tests/checkpoints/version-1"
    memory.put(str(released), "/run", recursive=True)
    options = {"algorithm": shoal.DiLoCo(3), "norm": True}
    assert train(shoal.MirroredStrategy(cpus(2)), URL, stop=6, **options) is None
    memory.get("/run/step-000000006", str(tmp_path / "step-000000006"), recursive=True)
    end, notes = train(shoal.MirroredStrategy(cpus(2)), f"file://{tmp_path}", **options)
    assert notes["resumed at"] == 6
    assert steps_in(tmp_path) == [7, 8, 9]
    expected = json.loads((released / "unbroken.json").read_text())["weights"][0]
    for key, values in expected.items():
        assert end["states"][0][0][key].flatten().tolist() == pytest.approx(values, rel=1e-9)


def test_safetensors_reads_what_is_streamed(tmp_path):
    dtypes = [torch.bool, torch.bfloat16, torch.float64, torch.float8_e5m2, torch.float4_e2m1fn_x2]
    tensors = {str(dtype): torch.ones(3, 8, dtype=torch.uint8).view(dtype) for dtype in dtypes}
    tensors |= {"none": torch.ones(0, 2), "one": torch.ones(()), "é": torch.eye(3)[:2].t()}
    files.save_file(tensors, DiskPath(path := tmp_path / "file"), {})
    from_library = load_file(path)
    assert digest(dict(sorted(from_library.items()))) == digest(dict(sorted(tensors.items())))


@pytest.mark.slow
def test_several_processes_share_a_store_or_have_their_own(tmp_path):
    def job(strategy):
        SharedStore.register()
        stores.check_a_sharded_job(strategy, f"shared://{tmp_path}/store")
        stores.check_a_sharded_job(strategy, URL)  # Each process has a memory of its own.
        stores.refuse_renames(pytest.MonkeyPatch())
        stores.check_a_sharded_job(strategy, tmp_path / "mount")

    run(2, job)


# ---- Saves that are cut short ----


@pytest.mark.parametrize("step", [2, 3], ids=["the same step again", "a new step"])
def test_a_store_that_fails_at_any_point_of_a_save_keeps_a_whole_checkpoint(step, one, caplog):
    found = []
    for moment in itertools.count():
        _, save, _ = counting(one, folder := f"{URL}/{moment}", [2], keep=1)
        calls = itertools.count()

        def fail(calls=calls, moment=moment):
            if next(calls) >= moment:
                raise ConnectionError("gone")

        with pytest.MonkeyPatch.context() as patch:
            before_each(patch, MemoryFileSystem, ["_open", "cp_file", "rm_file", "rmdir"], fail)
            try:
                failure = save(step, 99)
            except shoal.CheckpointError as error:
                failure = str(error)
        _, save, restore = counting(one, folder, keep=1)
        found.append(restore())
        save(4)
        assert stored(folder) == named(4)
        if failure is None:
            break
        assert f"Step {step} could not be saved in {folder}: ConnectionError: gone" in failure
    assert [key for key, _ in itertools.groupby(found)] == [(2, 2), (step, 99)]
    assert not caplog.records


@pytest.mark.parametrize("step", [2, 3], ids=["the same step again", "a new step"])
def test_a_mount_has_a_whole_checkpoint_at_every_point_of_a_save(step, one, tmp_path, caplog):
    moments, mkdir = [], os.mkdir

    def snapshot():
        moments.append(moment := tmp_path / str(len(moments)))
        mkdir(moment)
        for path in sorted(mount.rglob("*")):
            copy = moment / path.relative_to(mount)
            mkdir(copy) if path.is_dir() else shutil.copyfile(path, copy)

    with pytest.MonkeyPatch.context() as patch:
        stores.refuse_renames(patch)
        _, save, _ = counting(one, mount := tmp_path / "mount", [2], keep=1)
        before_each(patch, os, ["fsync", "unlink", "rmdir"], snapshot)
        patch.setattr(Path, "write_bytes", lambda path, data: in_halves(path, data, snapshot))
        save(step, 99)
    found = []
    for moment in moments:
        _, save, restore = counting(one, moment, keep=1)
        found.append(restore())
        save(4)
        assert steps_in(moment) == [4]
    assert [key for key, _ in itertools.groupby(found)] == [(2, 2), (step, 99)]
    assert not caplog.records


def in_halves(path, data, between):
    with path.open("wb", buffering=0) as file:
        file.write(data[: len(data) // 2])
        between()
        file.write(data[len(data) // 2 :])


def test_a_reader_never_finds_a_busy_store_empty(one, monkeypatch):
    _, save, _ = counting(one, URL, [1], keep=1)
    reader, ls = counting(one, URL)[2], MemoryFileSystem.ls

    def then_save(*args, **options):
        monkeypatch.setattr(MemoryFileSystem, "ls", ls)
        listed = ls(*args, **options)
        save(2)
        return listed

    monkeypatch.setattr(MemoryFileSystem, "ls", then_save)
    assert reader() == (2, 2)


@pytest.mark.parametrize("is_conditional", [True, False])
def test_survivors_add_a_step_without_asking_one_another(is_conditional, one, url, monkeypatch):
    counting(one, url, [1, 2], keep=2)
    weights = Record.of({"model": {"0": torch.ones(4)}})
    checkpoint = Checkpoint(5, {"model": {"kind": "model"}}, [weights])
    if not is_conditional:
        monkeypatch.setattr(object_store.ObjectPath, "claim", lambda _: True)
    writers = 1 if is_conditional or url != URL else 2
    all_write, may_end = threading.Barrier(writers + 1, timeout=30), threading.Event()

    def pause():
        all_write.wait()
        assert may_end.wait(30)

    def survive():
        return Folder(locate(url, 60), 2, "job").add_first(checkpoint)

    before_each(monkeypatch, files, ["write"], pause)
    with ThreadPoolExecutor() as pool:
        outcomes = [pool.submit(survive) for _ in range(writers)]
        all_write.wait()
        assert writers > 1 or not survive()
        may_end.set()
        assert all(outcome.result() for outcome in outcomes)
    assert not survive()
    assert stored(url) == named(2, 5)
    fs, root = stores.opened(url)
    assert load(fs.cat_file(f"{root}/step-000000005/model.safetensors"))["0"].tolist() == [1] * 4


@pytest.mark.parametrize("due", [5, 4])
def test_a_background_write_and_a_survivor_leave_each_other_alone(due, url):
    def checkpoint(step, value):
        weights = Record.of({"model": {"0": torch.full([4], value)}})
        return Checkpoint(step, {"model": {"kind": "model"}}, [weights])

    chief, survivor = (Folder(locate(url, 60), 2, "job") for _ in range(2))
    chief.path.make_folder()
    survivor.begun = due
    assert survivor.add_first(
        checkpoint(5, 1), lambda: chief.add(checkpoint(due, 2), Replay.REFUSE)
    )
    newest = chief.newest()
    both = [newest, chief.newest(but=[newest[1]])]
    assert [step for step, _ in both] == [5, due]
    for _, name in both:
        with ExitStack() as stack:
            OpenCheckpoint(chief.path / name, stack).verify(0, 1)
    chief.add(checkpoint(6, 3), Replay.REFUSE)
    assert stored(url) == named(5, 6)


def test_the_requests_of_a_save_and_a_restore_do_not_grow_with_the_steps_kept(one, monkeypatch):
    def requests(keep):
        _, save, restore = counting(one, f"{URL}/{keep}", range(1, keep + 2), keep=keep)
        calls = itertools.count()
        with monkeypatch.context() as patch:
            before_each(patch, Driver, ["call"], calls.__next__)
            save(99)
            restore()
        return next(calls)

    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 600)
    assert requests(2) == requests(12)


# ---- The ways of each cloud's driver ----


@pytest.fixture
def cloud(monkeypatch):
    def install(kind):
        monkeypatch.setitem(
            importlib.import_module("fsspec.registry")._registry, kind.protocol, kind
        )
        monkeypatch.setattr(kind, "objects", {}, raising=False)
        monkeypatch.setattr(kind, "folders", set(), raising=False)
        return f"{kind.protocol}://bucket/run"

    return install


@pytest.mark.parametrize("may_list_bucket", [True, False])
def test_rights_to_objects_are_enough_for_an_empty_bucket(may_list_bucket, one, cloud, monkeypatch):
    monkeypatch.setattr(buckets.Google, "may_list_bucket", may_list_bucket)
    _, save, restore = counting(one, cloud(buckets.Google))
    assert restore() == (0, 0)
    save(1)
    assert restore() == (1, 1)
    with pytest.raises(shoal.CheckpointError, match="bucket of gs://misspelt/run does not exist"):
        counting(one, "gs://misspelt/run")[2]()


@pytest.mark.parametrize("kind", [buckets.Google, buckets.Azure])
def test_pruning_leaves_no_folders_in_a_hierarchical_bucket(kind, one, cloud):
    counting(one, cloud(kind), [1, 2, 3], keep=1)
    assert kind.folders == {"bucket/run", "bucket/run/step-000000003"}


def test_a_step_that_is_saved_again_never_rests_on_a_pending_copy(one, cloud):
    _, save, restore = counting(one, cloud(buckets.Azure), [1])
    save(1, 99)
    assert restore() == (1, 99)


def test_a_download_asks_for_several_blocks_at_once():
    def work():  # In a process of its own, since fsspec's event loop keeps a thread.
        fsspec.register_implementation("concurrent", buckets.Concurrent)
        object_store._BLOCK_BYTES = 7
        path = object_store.ObjectPath.of("concurrent://bucket/file", 60)
        with path.open() as file:
            assert file.read() == bytes(range(100))
        assert path.driver.fs.most_waiting == 8
        path.driver.fs.fails_at = 70
        with pytest.raises(OSError, match="ConnectionError: reset"):
            path.open()

    unless_failed(outcomes(1, work))


# ---- Stores that will not do ----


@pytest.mark.parametrize("method", ["ls", "info", "cat_file"])
def test_a_store_that_fails_is_neither_empty_nor_damaged(method, one, monkeypatch, caplog):
    def refuse():
        raise RuntimeError(f"no entry with {os.environ['STORE_SECRET_KEY']} or pass/word2")

    monkeypatch.setenv("STORE_SECRET_KEY", "sesame" * 2)
    _, save, restore = counting(one, "memory://user:pass/word2@host/run", [1])
    before_each(monkeypatch, MemoryFileSystem, [method], refuse)
    for call in (restore, lambda: save(2)):
        with pytest.raises(shoal.CheckpointError, match=r"memory://host/run.*no entry") as raised:
            call()
        assert not re.search("sesame|word2", "".join(traceback.format_exception(raised.value)))
    assert not caplog.records


def test_a_store_that_hangs_is_given_up_on(monkeypatch):
    folder, answer = Folder(locate(URL, timeout=0.4), 1, "job"), threading.Event()
    before_each(monkeypatch, MemoryFileSystem, ["makedirs"], answer.wait)
    with pytest.raises(shoal.CheckpointError, match=r"no answer within 0\.2 s"):
        folder.hold()
    answer.set()


def test_a_missing_bucket_is_no_fresh_start(one, monkeypatch):
    monkeypatch.setattr(MemoryFileSystem, "root_marker", "")
    monkeypatch.setattr(fsspec, "url_to_fs", lambda *_, **__: (MemoryFileSystem(), "bucket/run"))
    _, save, restore = counting(one, "memory://bucket/run")
    for call in (restore, lambda: save(1)):
        with pytest.raises(shoal.CheckpointError, match="bucket of memory://bucket/run does not"):
            call()


def test_what_is_no_store_is_refused_in_words(one, monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    for error, message, folder in [
        (shoal.CheckpointError, "gs://bucket/run needs a driver.*gcsfs", "gs://a:b@bucket/run"),
        (ValueError, "no driver for `s4://`", "s4://bucket"),
        (ValueError, "what `Path` makes of a URL", Path("s3://bucket/run")),
        (ValueError, "chain of URLs", "simplecache::memory://run"),
        (ValueError, "not a folder", "memory://"),
    ]:
        with pytest.raises(error, match=message):
            counting(one, folder)
