"""Whose a folder is: one job writes there, may take its steps again, and hears what is amiss."""

import gc
import os
import shutil
import signal
import tempfile
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn, optim

import shoal
from shoal.checkpoint.format import files
from shoal.checkpoint.format.files import OpenCheckpoint
from tests.support.harness import Died, assert_all_raised, attempt, run, script
from tests.support.launchers import shoal_run
from tests.support.leaks import held
from tests.support.resumable import contents, counting, go_on, steps_in


@pytest.fixture
def one():
    return shoal.OneDeviceStrategy("cpu")


# ---- Steps that are taken again ----


def with_best(strategy, folder, stop, improves, *, every=10, keep=1, offset=0, **options):
    """The weight is the step plus `offset`. `best` saves at the steps in `improves`."""
    model = nn.ParameterList([torch.zeros(1)])
    sgd = optim.SGD(model.parameters())
    last = shoal.Checkpointer(strategy, folder / "last", every=every, model=model, sgd=sgd)
    best = shoal.Checkpointer(strategy, folder / "best", keep=keep, model=model, **options)
    for step in range(last.restore() + 1, stop + 1):
        model[0].data.fill_(step + offset)
        if step in improves:
            best.save(step)
        if every > 1 or step % 10 == 0:
            last.save(step)
    best.wait()


def weights_in(folder):
    return [load_file(path)["0"].item() for path in sorted(folder.glob("step-*/model.*"))]


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(
    ("before", "after", "keep", "expected"),
    [
        ({15}, {15}, 1, [15.5]),
        ({12, 17}, {12}, 1, [12.5]),
        ({5, 12, 15, 17}, {13, 25}, 3, [13.5, 25.5]),
        ({5, 15, 17}, {15}, 3, [5, 15.5]),
    ],
)
def test_the_best_model_follows_a_job_that_resumes(
    before, after, keep, expected, background, one, tmp_path
):
    with_best(one, tmp_path, 18, before, keep=keep)
    with_best(one, tmp_path, 30, after, keep=keep, offset=0.5, background=background)
    assert weights_in(tmp_path / "best")[-len(expected) :] == expected
    assert steps_in(tmp_path / "best") == list(map(int, weights_in(tmp_path / "best")))
    assert len(steps_in(tmp_path / "best")) <= keep
    assert 17 not in steps_in(tmp_path / "best")


@pytest.mark.parametrize("every", [10, 1], ids=["never due", "never called"])
def test_a_job_that_died_before_its_first_checkpoint_destroys_nothing(every, tmp_path):
    run(2, lambda s: with_best(s, tmp_path, 7, {3, 6}, every=every))
    run(2, lambda s: with_best(s, tmp_path, 12, {3}, every=every))
    assert weights_in(tmp_path / "best") == [3]
    assert [name[:25] for name in contents(tmp_path / "best")] == [
        "step-000000003",
        "superseded-step-000000006",
    ]


def test_a_new_run_does_not_take_an_old_runs_best_model(one, tmp_path):
    with_best(one, tmp_path, 20, {15})
    shutil.rmtree(tmp_path / "last")
    with pytest.raises(shoal.CheckpointError, match="already holds step 15"):
        with_best(one, tmp_path, 20, {5})
    assert weights_in(tmp_path / "best") == [15]


def test_starting_from_other_weights_gives_no_right_to_overwrite(one, tmp_path):
    with_best(one, tmp_path, 20, {5})
    model = nn.ParameterList([torch.zeros(1)])
    source = shoal.Checkpointer(one, tmp_path / "best", model=model)
    own = shoal.Checkpointer(one, tmp_path / "last", model=model, sgd=optim.SGD(model.parameters()))
    with pytest.raises(shoal.CheckpointError, match="already holds step 20"):
        own.save(source.restore() + 1)


def test_the_best_model_follows_a_restore_inside_the_loop_once(one, tmp_path):
    model = nn.Linear(1, 1)
    last, best = (shoal.Checkpointer(one, tmp_path / name, model=model) for name in "ab")
    last.save(10)
    best.save(15)
    best.save(last.restore() + 2)
    assert steps_in(tmp_path / "b") == [12]
    with pytest.raises(shoal.CheckpointError, match="already holds step 12"):
        best.save(11)


@pytest.mark.parametrize("theirs", [{5}, {15}, {3, 5}])
def test_a_resumed_job_deletes_no_best_model_that_another_run_wrote(theirs, one, tmp_path):
    with_best(one, tmp_path, 18, theirs, keep=2)
    shutil.rmtree(tmp_path / "last")
    with_best(one, tmp_path, 10, set())  # A new run, which ends before it has a best model.
    for stop, improves in [(20, {12}), (30, {22, 23})]:
        with_best(one, tmp_path, stop, improves, keep=2, offset=0.5)
    assert weights_in(tmp_path / "best") == [22.5, 23.5]
    aside = (tmp_path / "best").glob("superseded-*/model.*")
    assert {load_file(path)["0"].item() for path in aside} == theirs


def test_a_run_that_has_moved_still_owns_its_best_model(one, tmp_path):
    with_best(one, tmp_path / "here", 18, {5})
    (tmp_path / "here").rename(tmp_path / "there")
    with_best(one, tmp_path / "there", 18, {12})
    assert steps_in(tmp_path / "there/best") == [12]


# ---- Steps of another run, or of another checkpointer ----


@pytest.mark.parametrize("step", [1000, 1001], ids=["due", "not due"])
def test_a_new_run_is_refused_at_its_first_save(step, one, tmp_path):
    counting(one, tmp_path, [100, 200, 300])
    results = attempt(2, lambda strategy: counting(strategy, tmp_path, [step], every=1000))
    assert_all_raised(results, shoal.CheckpointError, "already holds step 300", "restore()")
    with pytest.raises(shoal.CheckpointError, match="neither wrote nor restored"):
        counting(one, tmp_path, [step], every=1000)
    assert steps_in(tmp_path) == [100, 200, 300]


def test_a_step_that_came_after_the_restore_is_another_runs(one, tmp_path):
    counting(one, tmp_path, [1])
    _, save, restore = counting(one, tmp_path)
    restore()
    run(1, go_on, tmp_path, 2)
    with pytest.raises(shoal.CheckpointError, match="another job has written step 2"):
        save(3)


@pytest.mark.parametrize("kind", ["alike", "fewer objects", "made later with fewer"])
def test_two_checkpointers_do_not_share_a_folder(kind, one, tmp_path):
    model = nn.Linear(1, 1)
    more = {} if kind == "alike" else {"lowest": torch.ones(1)}
    last = shoal.Checkpointer(one, tmp_path, model=model, **more)
    best = shoal.Checkpointer(one, tmp_path, keep=1, model=model)
    last.restore()
    last.save(10)
    if "later" in kind:
        best = shoal.Checkpointer(one, tmp_path, keep=1, model=model)
    with pytest.raises(shoal.CheckpointError, match="each checkpointer a folder of its own"):
        best.save(13)
    last.save(20)
    assert steps_in(tmp_path) == [10, 20]


def test_restoring_a_part_gives_no_right_to_prune_the_rest(one, tmp_path):
    model = nn.Linear(1, 1)
    shoal.Checkpointer(one, tmp_path, model=model, sgd=optim.SGD(model.parameters())).save(10)
    part = shoal.Checkpointer(one, tmp_path, keep=1, model=nn.Linear(1, 1))
    with pytest.raises(shoal.CheckpointError, match="also hold `sgd`, which would be lost"):
        part.save(part.restore() + 1)
    assert steps_in(tmp_path) == [10]


@pytest.mark.parametrize("background", [False, True])
def test_checkpointers_of_one_model_may_follow_one_another(background, tmp_path):
    def job(strategy):
        options = {"keep": 2, "background": background, "model": nn.Linear(1, 1)}
        for step in (1, 2, 3):
            shoal.Checkpointer(strategy, tmp_path, **options).save(step)
        shoal.Checkpointer(strategy, tmp_path, **options, more=torch.ones(1)).save(4, force=True)

    run(2, job)
    assert steps_in(tmp_path) == [3, 4]


# ---- One writer ----


def test_a_second_job_may_restore_but_not_save(one, tmp_path):
    _, save, _ = counting(one, tmp_path, [1])

    def second(strategy, saves):
        _, save, restore = counting(strategy, tmp_path, every=100)
        found = restore()
        return save(2) if saves else found

    assert run(2, second, False) == [(1, 1)] * 2
    refusals = attempt(2, second, True)
    assert_all_raised(refusals, shoal.CheckpointError, f"Another job (process {os.getpid()} on")
    save(2)
    assert steps_in(tmp_path) == [1, 2]


@pytest.mark.slow
def test_a_refused_job_is_not_restarted(one, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    holder = counting(one, tmp_path / "run", [1])
    source = """
        import shoal, torch
        shoal.Checkpointer(shoal.auto_strategy(), "run", t=torch.ones(1)).save(2)
    """
    result = shoal_run("-n", 1, "--max-restarts", 2, script(tmp_path, source))
    assert (result.returncode, result.stderr.count("Another job")) == (1, 1)
    assert "This is restart" not in result.stderr
    del holder


def test_a_dead_jobs_children_hold_no_lock(one, tmp_path):
    def job(strategy):
        holder = counting(strategy, tmp_path / "run", [1])
        if (child := os.fork()) == 0:
            for number in os.listdir("/proc/self/fd"):  # Or the test would wait for this process.
                if os.path.realpath(f"/proc/self/fd/{number}").count("pipe:"):
                    os.close(int(number))
            time.sleep(60)
            os._exit(0)
        (tmp_path / "child").write_text(str(child))
        signal.raise_signal(signal.SIGKILL)
        return holder

    assert_all_raised(attempt(1, job), Died)
    try:
        go_on(one, tmp_path / "run", 2)
    finally:
        os.kill(int((tmp_path / "child").read_text()), signal.SIGKILL)


def test_a_later_generation_takes_over_from_a_frozen_one(one, tmp_path, monkeypatch):
    launcher = {"SHOAL_LAUNCHER_REPORTS_LOST": "1", "TORCHELASTIC_RUN_ID": "the same"}
    for name, value in launcher.items():
        monkeypatch.setenv(name, value)
    _, save, _ = counting(one, tmp_path, [1])
    run(1, go_on, tmp_path, 2, env=lambda rank: launcher)
    with pytest.raises(shoal.CheckpointError, match="another job has written step 2"):
        save(3)


@pytest.mark.parametrize("ending", ["drop", "close"])
def test_the_folder_is_free_once_the_last_checkpointer_has_gone(ending, one, tmp_path):
    model = nn.Linear(1, 1)
    both = []
    for step in (1, 2):
        both.append(shoal.Checkpointer(one, tmp_path, background=True, model=model))
        both[-1].save(step, force=True)
    del both[0]
    assert (tmp_path / ".lock").exists()
    both.clear() if ending == "drop" else one.close()
    assert sorted(os.listdir(tmp_path)) == ["step-000000001", "step-000000002"]


def test_the_next_checkpointer_waits_for_a_dropped_ones_write(one, tmp_path, monkeypatch):
    write = files.write
    monkeypatch.setattr(files, "write", lambda *args: time.sleep(0.1) or write(*args))
    counting(one, tmp_path, [1], background=True)
    assert counting(one, tmp_path)[2]() == (1, 1)


def test_checkpointers_in_turn_leave_nothing_behind(one, tmp_path):
    def state():
        gc.collect()
        kept = sum(str(type(each).__module__).startswith("shoal.") for each in gc.get_objects())
        return held(), kept, signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGUSR1)

    def trials(numbers):
        for number in numbers:
            go_on(one, tmp_path / str(number % 7), number, background=number % 2 == 0)
        return state()

    assert trials(range(3)) == trials(range(3, 30))


@pytest.mark.parametrize("moment", ["__init__", "verify"])
def test_a_reader_outlasts_pruning(moment, one, tmp_path, monkeypatch, caplog):
    _, save, _ = counting(one, tmp_path, [1], keep=1)
    original = getattr(OpenCheckpoint, moment)

    def after_a_save(*args):
        monkeypatch.undo()
        save(2)
        return original(*args)

    monkeypatch.setattr(OpenCheckpoint, moment, after_a_save)
    assert counting(one, tmp_path)[2]() == ((2, 2) if moment == "__init__" else (1, 1))
    assert not caplog.records


# ---- Folders that will not do ----


def test_a_read_only_folder_can_be_restored_from_but_fails_the_first_save(one):
    def job(strategy, folder):
        if os.geteuid() == 0:
            counting(strategy, folder.parent / "for imports", [1])[2]()
            os.seteuid(65534)
        _, save, restore = counting(strategy, folder, every=100)
        assert restore()[0] == (3 if folder.exists() else 0)
        save(4)

    with tempfile.TemporaryDirectory() as name:  # Unlike `tmp_path`, another user can reach it.
        counting(one, folder := Path(name, "run"), [3])
        Path(name).chmod(0o755)
        folder.chmod(0o555)
        for path in (folder, folder / "new"):
            assert_all_raised(attempt(1, job, path), shoal.CheckpointError, "cannot be written to")


@pytest.mark.parametrize("inside", ["", "run"])
def test_a_dangling_link_is_no_fresh_start(inside, one, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "unmounted")
    _, save, restore = counting(one, tmp_path / "link" / inside, every=100)
    for call in (restore, lambda: save(1)):
        with pytest.raises(shoal.CheckpointError, match=r"link to .*unmounted, which does not"):
            call()


@pytest.mark.parametrize(
    "name", ["run/step-000000007", "a/b/step-000000007", "step-7", "step-000000007.bak", "final"]
)
@pytest.mark.parametrize("steps", [[7], [5, 7]])
def test_a_checkpoint_out_of_place_is_named(name, steps, one, tmp_path):
    counting(one, tmp_path, steps)
    os.renames(tmp_path / "step-000000007", tmp_path / name)
    outcome = "resume from step 5" if 5 in steps else "start afresh"
    with pytest.raises(
        shoal.CheckpointError, match=f"{outcome}, though it found {tmp_path / name}"
    ):
        counting(one, tmp_path)[2]()


def test_an_archive_and_the_neighbours_of_a_pruned_step_are_named(one, tmp_path):
    counting(one, tmp_path / "run", [7])
    with pytest.raises(shoal.CheckpointError, match=r"found .*run/step-000000007"):
        counting(one, tmp_path / "run/step-000000003")[2]()
    (tmp_path / "other").mkdir()
    (tmp_path / "other/step-000000007.tar").touch()
    with pytest.raises(shoal.CheckpointError, match=r"found .*7\.tar"):
        counting(one, tmp_path / "other")[2]()


def test_a_best_model_inside_the_folder_is_no_stray(one, tmp_path):
    counting(one, tmp_path / "best", [7])
    assert counting(one, tmp_path, lowest=torch.ones(1))[2]() == (0, 0)
    best = counting(one, tmp_path / "best")
    assert counting(one, tmp_path)[2]() == (0, 0)
    assert best[2]() == (7, 7)
