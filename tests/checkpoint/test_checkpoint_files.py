"""What is on the disk: it is plain, whole or absent, and refused if it does not fit."""

import copy
import errno
import itertools
import json
import os
import resource
import shutil
import signal
import stat
import threading
from collections import Counter, OrderedDict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn, optim
from torch.utils.data import DataLoader

import shoal
from shoal.base import codec
from shoal.checkpoint.format import files
from shoal.checkpoint.format.records import Record
from shoal.checkpoint.sharded_save import Part, await_receipts
from shoal.checkpoint.storage.disk import DiskPath
from shoal.tensors.digests import digest
from tests.support.harness import ROOT, Died, assert_all_raised, attempt, execute, run, script
from tests.support.resumable import Log, build, contents, counting, forge, steps_in, train
from tests.support.strategies import cpus

FILES = ["manifest.json", "model.safetensors", "shoal-state.json", "shoal-state.safetensors"]


def alone(folder, **options):
    return shoal.Checkpointer(shoal.OneDeviceStrategy("cpu"), folder, **options)


@pytest.fixture
def one():
    return shoal.OneDeviceStrategy("cpu")


# ---- Plain files ----


class Wrapping(nn.Module):
    def __init__(self):
        super().__init__()
        self.module = nn.Linear(3, 3)
        self.head = nn.Linear(3, 3).bfloat16()
        self.tied = nn.Linear(3, 3)
        self.tied.weight = self.module.weight
        self.odd = nn.ModuleDict({"a/b": nn.BatchNorm1d(3)})


@pytest.mark.slow
@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("compiled", ["inside", "before", "after"])
def test_weights_load_strictly_into_the_plain_model(compiled, replicas, tmp_path):
    def prepared():
        strategy, model = shoal.MirroredStrategy(cpus(replicas)), Wrapping()
        original = copy.deepcopy(model)
        if compiled == "inside":
            model.head = torch.compile(model.head)
        model = strategy.prepare(torch.compile(model) if compiled == "before" else model)
        model = torch.compile(model) if compiled == "after" else model
        return original, model, shoal.Checkpointer(strategy, tmp_path, model=model)

    original, _, checkpointer = prepared()
    checkpointer.save(1)
    plain = Wrapping()
    plain.load_state_dict(load_file(tmp_path / "step-000000001/model.safetensors"), strict=True)
    assert digest(plain.state_dict()) == digest(original.state_dict())
    _, model, checkpointer = prepared()
    checkpointer.restore()
    assert digest([*model.state_dict().values()]) == digest([*original.state_dict().values()])


def test_a_restore_calls_the_hooks_that_load_state_dict_calls(tmp_path):
    def hooked():
        model, calls = Wrapping(), []
        for module in model.modules():
            module.register_load_state_dict_pre_hook(
                lambda _, state, prefix, about, *rest: calls.append((list(state), prefix, about))
            )
            module.register_load_state_dict_post_hook(lambda m, _: calls.append(type(m)))
        return model, calls

    (plain, expected), (model, calls) = hooked(), hooked()
    plain.load_state_dict(plain.state_dict())
    alone(tmp_path, model=plain).save(1)
    alone(tmp_path, model=model).restore()
    assert calls == expected
    assert digest(model.state_dict()) == digest(plain.state_dict())


def test_it_saves_when_due_and_keeps_the_last_few(one, tmp_path):
    checkpointer, save, restore = counting(one, tmp_path / "new/folder", every=3, keep=2)
    assert restore() == (0, 0)
    for step in range(1, 12):
        save(step)
    assert steps_in(tmp_path / "new/folder") == [6, 9]
    checkpointer.save(11, force=True)
    assert restore() == (11, 11)
    newest = tmp_path / "new/folder/step-000000011"
    assert sorted(os.listdir(newest)) == FILES
    assert len({stat.S_IMODE((newest / name).stat().st_mode) for name in FILES}) == 1


def test_equal_replicas_are_stored_once(tmp_path):
    run(3, lambda strategy: counting(strategy, tmp_path, [1], size=100_000) and None)
    assert sum(path.stat().st_size for path in tmp_path.glob("*/*")) < 450_000


TENSORS = st.builds(
    lambda dtype, shape: torch.arange(6).to(dtype)[: np.prod(shape, dtype=int)].view(shape).t(),
    st.sampled_from([torch.bool, torch.int16, torch.bfloat16, torch.float64, torch.complex128]),
    st.sampled_from([(), (0,), (2, 3)]),
)
KEYS = st.none() | st.integers() | st.text(max_size=3) | st.tuples(st.booleans(), st.floats(0, 1))
ODD = [
    torch.float16,
    torch.device("cpu"),
    torch.Size([2]),
    np.float32(2),
    np.eye(2, dtype="u4"),
    1j,
]
STATES = st.recursive(
    KEYS | st.floats() | st.binary(max_size=3) | TENSORS | st.sampled_from(ODD),
    lambda inner: (
        st.lists(inner, max_size=3).flatmap(
            lambda items: st.sampled_from([items, tuple(items), deque(items, 5)])
        )
        | st.dictionaries(KEYS, inner, max_size=3).flatmap(
            lambda items: st.sampled_from([items, OrderedDict(items)])
        )
        | st.lists(st.integers(0, 3)).map(Counter)
    ),
    max_leaves=8,
)


@pytest.mark.slow
@given(STATES, st.booleans())
@settings(max_examples=60)
def test_any_plain_state_comes_back_as_it_was(tmp_path_factory, state, background):
    folder, saved, loaded = tmp_path_factory.mktemp("state"), Log(), Log()
    saved.batches = [state, torch.eye(2).to_sparse(), {1: torch.ones(1), "1": torch.zeros(1)}, {3}]
    checkpointer = alone(folder, log=saved, background=background)
    checkpointer.save(1)
    checkpointer.wait()
    alone(folder, log=loaded).restore()
    assert repr(loaded.batches) == repr(saved.batches)
    json.loads((folder / "step-000000001/shoal-state.json").read_text(), parse_constant=pytest.fail)


def test_loading_calls_nothing_that_a_file_names():
    with pytest.raises(ValueError, match="unknown kind"):
        Record({"log": {"dtype": "load"}}, {}).state("log")


# ---- Crashes, damage and full disks ----


@pytest.mark.slow
@pytest.mark.parametrize("step", [2, 3], ids=["the same step again", "a new step"])
def test_a_kill_at_any_point_of_a_save_leaves_a_whole_checkpoint(step, one, tmp_path, caplog):
    def die_at(strategy, folder, moment):
        _, save, _ = counting(strategy, folder, [2], keep=1)
        calls = itertools.count()

        def fragile(fn):
            def call(*args, **kwargs):
                if next(calls) == moment:
                    signal.raise_signal(signal.SIGKILL)
                return fn(*args, **kwargs)

            return call

        files.save_file = fragile(files.save_file)
        os.fsync, os.rename, os.unlink = map(fragile, (os.fsync, os.rename, os.unlink))
        save(step, 99)

    found = []
    for moment in itertools.count():
        (outcome,) = attempt(1, die_at, folder := tmp_path / str(moment), moment)
        _, save, restore = counting(one, folder, keep=1)
        found.append(restore())
        save(4)
        assert steps_in(folder) == [4]  # And nothing is left over.
        if not isinstance(outcome, Died):
            break
    assert [key for key, _ in itertools.groupby(found)] == [(2, 2), (step, 99)]
    assert not caplog.records


def flip(path, at=0.5):
    data = bytearray(path.read_bytes())
    data[min(int(len(data) * at), len(data) - 1)] ^= 0x10
    path.write_bytes(data)


DAMAGE = {
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "flipped": flip,
    "last byte flipped": lambda path: flip(path, 1),
    "deleted": Path.unlink,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", FILES)
def test_damage_is_reported_and_the_one_before_loads(name, damage, one, tmp_path, caplog):
    counting(one, tmp_path, [1, 3], keep=2)
    DAMAGE[damage](tmp_path / "step-000000003" / name)
    _, save, restore = counting(one, tmp_path, keep=2)
    assert restore() == (1, 1)
    assert "step-000000003 is damaged" in caplog.text
    assert name in caplog.text
    save(2)
    kept, *whole = contents(tmp_path)
    assert kept.startswith("damaged-step-000000003")
    assert whole == ["step-000000001", "step-000000002"]


BEYOND_LIMITS = {
    "deeper than the limit": (FILES[0], lambda path: path.write_text("[" * 200_000)),
    "and the limit is 16777216": (FILES[0], lambda path: os.truncate(path, 8 << 30)),
    "not a plain file": (FILES[0], lambda path: (path.unlink(), os.mkfifo(path))),
    "limit of 300 levels": (FILES[2], lambda path: forge(path, b'{"a":' * 200_000)),
    "brackets, commas": (FILES[2], lambda path: forge(path, b"[" + b"[]," * 100_000)),
    "limit of 2000000 bytes": (FILES[2], lambda path: forge(path, b" " * 2_000_001)),
    "too large": (FILES[1], lambda path: forge(path, (1 << 40).to_bytes(8, "little") + b"{}")),
}


@pytest.mark.parametrize("phrase", BEYOND_LIMITS)
def test_a_file_beyond_the_limits_is_damaged(phrase, one, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(files, "OUTLINES_BYTES", 2_000_000)
    monkeypatch.setattr(codec, "MOST_MARKS", 100_000 if "commas" in phrase else codec.MOST_MARKS)
    counting(one, tmp_path, [1, 2])
    name, damage = BEYOND_LIMITS[phrase]
    damage(tmp_path / "step-000000002" / name)
    _, save, restore = counting(one, tmp_path)
    assert restore() == (1, 1)
    assert phrase in caplog.text
    save(2)


def test_nothing_is_saved_that_is_beyond_the_limits(tmp_path):
    log = Log()
    log.batches = ['[{\\"' * 1000, "\\", "[" * 1000]  # Brackets in a string do not count.
    checkpointer = alone(tmp_path, log=log)
    checkpointer.save(1)
    for _ in range(110):
        log.batches = [{"a": log.batches}] if len(log.batches) > 1 else [{"a": log.batches[0]}]
    with pytest.raises(shoal.CheckpointError, match=r"Step 2 could not be saved.*300 levels"):
        checkpointer.save(2)
    assert steps_in(tmp_path) == [1]
    assert alone(tmp_path, log=Log()).restore() == 1


def test_a_sharded_save_names_a_full_disk_that_has_no_room_for_the_reason(tmp_path, monkeypatch):
    def full(path, data=b"", write=DiskPath.write_bytes):
        if data:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(path, data)

    monkeypatch.setattr(DiskPath, "write_bytes", full)
    Part(DiskPath(tmp_path), 1, [], None).finish()
    with pytest.raises(OSError, match=r"replica 1 .*No space left"):
        await_receipts(DiskPath(tmp_path), {1: {}}, 10)


def test_if_all_are_damaged_nobody_starts_afresh(one, tmp_path):
    counting(one, tmp_path, [1, 2])
    for path in tmp_path.glob("*/model.safetensors"):
        flip(path)
    results = attempt(2, lambda strategy: counting(strategy, tmp_path)[2]())
    assert_all_raised(results, shoal.CheckpointError, "step-000000001 is", "step-000000002 is")


def test_another_hosts_copy_stands_in_for_a_damaged_one(tmp_path):
    run(2, lambda s: counting(s, tmp_path / str(s.replica_id), [1, 2]) and None)
    flip(tmp_path / "0/step-000000002/model.safetensors")
    assert run(2, lambda s: counting(s, tmp_path / str(s.replica_id))[2]()) == [(2, 2)] * 2


@pytest.mark.parametrize("background", [False, True])
def test_a_full_disk_raises_everywhere_and_harms_nothing(background, one, tmp_path):
    def job(strategy):
        checkpointer, save, _ = counting(strategy, tmp_path, [1], 50_000, background=background)
        checkpointer.wait()
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        save(2)
        save(3)

    assert_all_raised(attempt(2, job), shoal.CheckpointError, "Step 2 could not be saved")
    assert steps_in(tmp_path) == [1]
    assert counting(one, tmp_path, size=50_000)[2]() == (1, 1)


def test_a_background_save_holds_the_state_as_it_was(one, tmp_path, monkeypatch):
    go, write = threading.Event(), files.write
    monkeypatch.setattr(files, "write", lambda *args: go.wait(30) and write(*args))
    _, save, restore = counting(one, tmp_path, [2], every=2, background=True)
    save(3)  # This changes the weights, and returns, before the write has begun.
    go.set()
    assert restore() == (2, 2)


def test_a_new_run_does_not_overwrite_an_old_one(one, tmp_path):
    counting(one, tmp_path, [7, 8])
    for step in (1, 8):
        with pytest.raises(shoal.CheckpointError, match=r"already holds step 8.*restore"):
            counting(one, tmp_path, [step])
    assert steps_in(tmp_path) == [7, 8]
    with pytest.raises(ValueError, match="is one checkpoint"):
        counting(one, tmp_path / "step-000000007")


@pytest.mark.slow
def test_a_last_write_that_fails_in_the_background_fails_the_job(tmp_path):
    source = """
        import resource, shoal, torch
        saver = shoal.Checkpointer(shoal.auto_strategy(), "run", background=True, t=torch.ones(9))
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        saver.save(1)
    """
    script(tmp_path, source)
    result = execute("train", cwd=tmp_path)
    assert result.returncode == 1
    assert "Step 1 could not be saved" in result.stderr


# ---- What does not fit ----


class Strict(Log):
    def load_state_dict(self, state):
        super().load_state_dict(state)
        assert not self.batches, "too many"


def objects(strategy, model=None, kind=optim.Adam, rows=12, swaps=False, **changes):
    model = model or swapped(4, nn.Linear(8, 3))
    parameters = list(model.parameters())
    parameters[1:3] = parameters[2:0:-1] if swaps else parameters[1:3]
    optimizer = kind(parameters)
    return {
        "a_log": Log(),
        "model": model,
        "optimizer": optimizer,
        "scheduler": optim.lr_scheduler.StepLR(optimizer, 1),
        "variable": shoal.Variable([0.0, 0.0]),
        "batches": strategy.distribute_dataset(DataLoader(range(rows), 4)),
        "z_log": Log(),
    } | changes


def swapped(index, layer):
    model = build()
    model[1] = nn.LayerNorm(8).double()
    model[index] = layer.double()
    return model


def sgd():
    return optim.SGD(build().parameters())


MISFITS = {
    r"`4.weight` is float64 \(3, 8\) in the checkpoint, and float64 \(5, 8\) here": lambda: {
        "model": swapped(4, nn.Linear(8, 5))
    },
    "`4.bias` is only in the checkpoint": lambda: {"model": swapped(4, nn.Linear(8, 3, False))},
    "`2.weight` is only in the model": lambda: {"model": swapped(2, nn.LayerNorm(8))},
    "`0.weight` is float64 .* float32": lambda: {"model": swapped(4, nn.Linear(8, 3)).float()},
    "Adam in the checkpoint, and SGD here": lambda: {"kind": optim.SGD},
    r"have \[6\] parameters .* \[2\] here": lambda: {"kind": lambda p: optim.Adam([*p][:2])},
    "parameter 0 of group 0": lambda: {"kind": lambda p: optim.Adam([*p][::-1])},
    "`model.1.weight` stands where `model.0.bias` did": lambda: {"swaps": True},
    "StepLR .* ConstantLR": lambda: {"scheduler": optim.lr_scheduler.ConstantLR(sgd())},
    r"`variable`: it is float32 \(2,\)": lambda: {"variable": shoal.Variable(0.0)},
    "number of rows was 12 and not 13": lambda: {"rows": 13},
    "`ema`: the checkpoint has only `a_log`, `batches`": lambda: {"ema": build()},
    "`z_log`: its kind is object": lambda: {"z_log": build()},
    "`z_log`: `load_state_dict` raised .*too many": lambda: {"z_log": Strict()},
}


@pytest.mark.parametrize("message", MISFITS)
def test_a_misfit_is_named_and_nothing_changes(message, one, tmp_path):
    saved = objects(one)
    saved["a_log"].batches = saved["z_log"].batches = [[1]]
    nn.init.zeros_(saved["model"][0].weight)
    next(batches := iter(saved["batches"])), next(batches)
    shoal.Checkpointer(one, tmp_path, **saved).save(1)

    given = objects(one, **MISFITS[message]())
    checkpointer = shoal.Checkpointer(one, tmp_path, **given)
    look = lambda: digest([entry.states() for entry in checkpointer._entries])  # noqa: E731
    before = look()
    with pytest.raises(shoal.CheckpointError, match=message):
        checkpointer.restore()
    assert look() == before


def test_a_newer_format_is_refused_rather_than_passed_over(one, tmp_path):
    counting(one, tmp_path, [1, 2])
    (tmp_path / "step-000000002/manifest.json").write_text('{"format": 3}')
    results = attempt(2, lambda strategy: counting(strategy, tmp_path)[2]())
    assert_all_raised(results, shoal.CheckpointError, "format version 3", "up to version 2")


def test_part_of_a_checkpoint_can_be_restored(tmp_path, caplog):
    alone(tmp_path, model=build(), log=Log()).save(5)
    assert alone(tmp_path, model=build()).restore() == 5
    assert "also holds `log`" in caplog.text


def test_bad_arguments_name_the_repair(one, tmp_path):
    unsavable, model = Log(), build()
    unsavable.batches = [print]
    (tmp_path / "file").touch()
    for error, message, call in [
        (TypeError, "the strategy and then a folder", lambda: shoal.Checkpointer(tmp_path, one)),
        (ValueError, "Name what is to be saved", lambda: alone(tmp_path)),
        (ValueError, "not a folder", lambda: alone(tmp_path / "file", model=model)),
        (ValueError, "not a folder", lambda: alone("s4://bucket", model=model)),
        (ValueError, "`keep` must be 1 or more", lambda: alone(tmp_path, keep=0, model=model)),
        (TypeError, "`every` must be a whole", lambda: alone(tmp_path, every=0.5, model=model)),
        (ValueError, "cannot name a file", lambda: alone(tmp_path, **{"../model": model})),
        (TypeError, "`loader` is a DataLoader", lambda: alone(tmp_path, loader=DataLoader([1]))),
        (TypeError, "`log/batches/0` is a builtin", lambda: alone(tmp_path, log=unsavable)),
        (ValueError, "`step` must be 0 or more", lambda: alone(tmp_path, model=model).save(-1)),
        (shoal.CheckpointError, "file", lambda: alone(tmp_path / "file/a", model=model).save(1)),
    ]:
        with pytest.raises(error, match=message):
            call()
    strategy = shoal.MirroredStrategy(cpus(2))
    with pytest.raises(RuntimeError, match="outside `run`"):
        strategy.run(shoal.Checkpointer(strategy, tmp_path, model=model).save, (1,))


# ---- Format version 1 ----

VERSION_1 = ROOT / "tests/checkpoints/version-1"


def test_a_version_1_checkpoint_opens_whole(tmp_path):
    """Two replicas of `resumable.train` wrote it under DiLoCo(3), with BatchNorm. Never edit it."""
    shutil.copytree(VERSION_1, tmp_path, dirs_exist_ok=True)
    strategy = shoal.MirroredStrategy(cpus(2))
    end, notes = train(strategy, tmp_path, algorithm=shoal.DiLoCo(3), norm=True)
    assert (notes["resumed at"], end["steps"], end["seen"]) == (4, 9, 36)
    expected = json.loads((VERSION_1 / "unbroken.json").read_text())
    assert end["ids"] == expected["ids"]
    assert end["next draw"].item() == expected["next draw"]
    for (weights, _), theirs in zip(end["states"], expected["weights"], strict=True):
        for key, values in theirs.items():
            assert weights[key].flatten().tolist() == pytest.approx(values, rel=1e-9)


def test_the_manifest_is_as_documented(one, tmp_path):
    counting(one, tmp_path, [1])
    for path in (tmp_path / "step-000000001", VERSION_1 / "step-000000004"):
        contents = {name: (path / name).read_bytes() for name in FILES[1:]}
        assert json.loads((path / "manifest.json").read_text()) == {
            "format": 1,
            "files": {
                name: {"bytes": len(data), "xxh128": xxhash.xxh3_128_hexdigest(data)}
                for name, data in contents.items()
            },
        }
