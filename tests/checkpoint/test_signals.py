"""A scheduler signals every process of a job, and the job still saves."""

import faulthandler
import multiprocessing
import os
import signal
import subprocess
import time

import psutil
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import shoal
from tests.support.chaos import until
from tests.support.harness import DEADLINE, Died, assert_all_raised, attempt, command, run, script
from tests.support.resumable import steps_in


def signal_all(how):
    for process in multiprocessing.active_children():
        os.kill(process.pid, how)
    signal.raise_signal(how)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(64))


LOADERS = {
    "per replica": lambda strategy, loader: strategy.distribute_dataset(loader),
    "whole batch": lambda strategy, loader: strategy.distribute(loader),
    "a whole stream": lambda s, loader: s.distribute(DataLoader(Stream(), num_workers=1)),
    "from a function": lambda s, loader: s.distribute_datasets_from_function(lambda _: loader),
}
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("method", "how", "loop", "replicas"),
    [
        ("fork", signal.SIGUSR1, "per replica", 1),
        ("fork", signal.SIGTERM, "whole batch", 2),
        ("fork", signal.SIGUSR1, "whole batch", 1),
        ("fork", signal.SIGTERM, "a whole stream", 1),
        ("fork", signal.SIGTERM, "from a function", 1),
        pytest.param("spawn", signal.SIGTERM, "per replica", 1, marks=slow),
        pytest.param("forkserver", signal.SIGTERM, "whole batch", 1, marks=slow),
    ],
)
@pytest.mark.extra_for(method="forkserver")
def test_loader_workers_serve_until_the_save(method, how, loop, replicas, tmp_path):
    def job(strategy):
        if method == "forkserver":  # This process is itself the child of one, which it cannot use.
            multiprocessing.forkserver._forkserver.__init__()
        options = {"multiprocessing_context": method, "persistent_workers": True}
        batches = LOADERS[loop](strategy, DataLoader(range(64), 2, num_workers=1, **options))
        batches = iter(batches)
        next(batches)  # The worker is older than the checkpointer.
        checkpointer = shoal.Checkpointer(strategy, tmp_path, every=99, model=nn.Identity())
        signal_all(how)
        for _ in range(8):  # More than were fetched ahead.
            next(batches)
        with pytest.raises(SystemExit, match="143"):
            checkpointer.save(1)

    run(replicas, job)
    assert steps_in(tmp_path) == [1]


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=slow)])
def test_a_worker_that_is_starting_survives_and_none_outlives_a_killed_job(method, tmp_path):
    def job(strategy):
        loader = DataLoader(range(8), 2, num_workers=1, multiprocessing_context=method)
        batches = iter(strategy.distribute(loader))
        (worker,) = multiprocessing.active_children()
        status = f"/proc/{worker.pid}/status"
        is_blocking = lambda: "SigBlk:\t0000000000004200" in open(status).read()  # noqa: E731, SIM115
        until(lambda: method == "fork" or is_blocking())
        time.sleep(0.1 * (method == "fork"))
        os.kill(worker.pid, signal.SIGTERM)
        next(batches)
        (tmp_path / "worker").write_text(str(worker.pid))
        signal.raise_signal(signal.SIGKILL)

    assert_all_raised(attempt(1, job), Died)  # The worker holds the harness's pipe, if forked.
    until(lambda: has_ended(int((tmp_path / "worker").read_text())))


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_the_step_is_saved_though_a_plain_loaders_workers_die(tmp_path):
    def job(strategy):
        checkpointer = shoal.Checkpointer(strategy, tmp_path, every=99, model=nn.Identity())
        next(batches := iter(DataLoader(range(64), num_workers=1)))
        (worker,) = multiprocessing.active_children()
        signal.raise_signal(signal.SIGUSR1)
        os.kill(worker.pid, signal.SIGUSR1)
        until(lambda: has_ended(worker.pid))
        with pytest.raises(SystemExit, match="143"):
            checkpointer.save(1)
        del batches

    run(1, job)
    assert steps_in(tmp_path) == [1]


def test_a_datasets_own_programs_can_still_be_stopped():
    class Converting:
        def __len__(self):
            return 1

        def __getitem__(self, index):
            with subprocess.Popen(["sleep", "5"]) as program:
                program.terminate()
            return program.returncode

    loader = lambda s: s.distribute_dataset(DataLoader(Converting(), num_workers=1))  # noqa: E731
    assert run(1, lambda s: torch.cat(list(loader(s))).tolist()) == [[-signal.SIGTERM]]


@pytest.mark.parametrize("kind", ["Python", "faulthandler"])
def test_a_programs_own_use_of_sigusr1_stays(kind, tmp_path):
    def job(strategy):
        with (tmp_path / "heard").open("w") as file:
            if kind == "Python":
                signal.signal(signal.SIGUSR1, lambda *_: file.write("yes"))
            else:
                faulthandler.register(signal.SIGUSR1, file)
            checkpointer = shoal.Checkpointer(strategy, tmp_path / "run", every=9, m=nn.Identity())
            signal.raise_signal(signal.SIGUSR1)
            checkpointer.save(1)

    run(1, job)
    assert (tmp_path / "heard").read_text()
    assert steps_in(tmp_path / "run") == []


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGUSR1])
def test_signals_kill_again_once_the_strategy_is_closed(how, tmp_path):
    def job(strategy):
        checkpointer = shoal.Checkpointer(strategy, tmp_path, model=nn.Identity())
        strategy.close()
        signal.raise_signal(how)
        del checkpointer

    assert_all_raised(attempt(1, job), Died)


@slow
@pytest.mark.parametrize("to_all", [True, False])
@pytest.mark.extra_for(to_all=False)
def test_sigusr1_has_a_launched_job_save_and_end(to_all, tmp_path):
    source = """
        import itertools, pathlib, time, shoal, torch
        strategy = shoal.auto_strategy()
        loader = torch.utils.data.DataLoader(range(10**5), num_workers=1, persistent_workers=True)
        batches = iter(strategy.distribute_dataset(loader))
        checkpointer = shoal.Checkpointer(strategy, "run", every=10**6, t=torch.ones(1))
        for step, _ in enumerate(batches, 1):
            checkpointer.save(step)
            pathlib.Path("training").touch()
            time.sleep(0.01)
    """
    words = command("shoal", "run", "-n", 1, "--max-restarts", 1, script(tmp_path, source))
    with subprocess.Popen(words, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as launcher:
        try:
            until(lambda: (tmp_path / "training").exists() or launcher.poll() is not None)
            root = psutil.Process(launcher.pid)
            for process in [*(root.children(recursive=True) if to_all else ()), root]:
                process.send_signal(signal.SIGUSR1)
            errors = launcher.communicate(timeout=DEADLINE)[1]
        finally:
            launcher.kill()
    assert (launcher.returncode, len(steps_in(tmp_path / "run"))) == (143, 1), errors
    assert "still running" not in errors
    assert "Traceback" not in errors
