"""Checkpoints on a real S3 server."""

import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

import shoal
from shoal.checkpoint.folder import Folder
from shoal.checkpoint.format.records import Checkpoint, Record
from shoal.checkpoint.storage.urls import locate
from tests.support import stores
from tests.support.harness import DEADLINE, assert_all_raised, attempt, command, run, script
from tests.support.resumable import counting, train
from tests.support.stores import named, stored

SIZE = 40_000_000  # 160 MB: several parts of an upload, and time to interrupt it.
ENDLESS = f"""
    import sys, shoal, torch
    weights = torch.nn.ParameterList([torch.zeros({SIZE})])
    saver = shoal.Checkpointer(
        shoal.auto_strategy(), sys.argv[1], keep=1, background=sys.argv[2] == "True", model=weights
    )
    for step in range(saver.restore() + 1, int(sys.argv[3]) + 1):
        weights[0].data.fill_(step)
        saver.save(step)
"""


@pytest.fixture
def one(server):
    with shoal.OneDeviceStrategy("cpu") as strategy:
        yield strategy


@pytest.fixture
def start(url, tmp_path):
    jobs = []

    def start(background=False, until=1000, **environment):
        script(tmp_path, ENDLESS)
        words = command("train", url, background, until)
        options = {"cwd": tmp_path, "env": os.environ | environment, "text": True}
        jobs.append(subprocess.Popen(words, stderr=subprocess.PIPE, **options))
        return jobs[-1]

    yield start
    for job in jobs:
        job.kill()
        job.communicate()


def await_the_middle_of(step, url):
    fs, root = stores.opened(url)
    deadline = time.monotonic() + DEADLINE
    while not fs.exists(f"{root}/step-{step:09d}/shoal-state.json"):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def assert_goes_on_from(step, strategy, url, caplog):
    assert stored(url) == named(step, step + 1)
    _, save, restore = counting(strategy, url, size=SIZE, keep=1)
    assert restore() == (step, step)
    save(step + 2)
    assert stored(url) == named(step + 2)
    assert not caplog.records


def test_it_keeps_the_last_few_and_saves_a_step_again(one, url):
    stores.check_keeping_and_saving_again(one, url)


def test_damage_is_reported_and_set_aside(one, url, caplog):
    stores.check_damage(one, url, caplog)


def test_the_best_model_follows_a_job_that_resumes(one, url):
    stores.check_the_best_model(one, url)


def test_a_sharded_job_resumes(url):
    run(2, stores.check_a_sharded_job, url)


def test_two_hosts_with_forked_loader_workers_resume_to_the_same_bits(url, tmp_path):
    options = {"workers": 1, "dropout": 0.2, "background": True, "every": 2}

    def job(strategy):
        unbroken, _ = train(strategy, tmp_path, **options)
        train(strategy, url, stop=5, **options)
        resumed, notes = train(strategy, url, **options)
        assert notes["resumed at"] == 4
        assert_close(resumed["states"], unbroken["states"], rtol=0, atol=0)

    run(2, job, transport="gloo")
    assert stored(url) == named(4, 6, 8)


def test_one_of_several_survivors_writes(url):
    weights = Record.of({"model": {"0": torch.ones(1_000_000)}})
    checkpoint = Checkpoint(5, {"model": {"kind": "model"}}, [weights])
    folders = [Folder(locate(url, 60), 2, "job") for _ in range(4)]
    folders[0].path.make_folder()
    with ThreadPoolExecutor() as pool:
        assert sum(pool.map(lambda folder: folder.add_first(checkpoint), folders)) == 1
    assert stored(url) == named(5)


def test_survivors_save_the_last_finished_step(one, url):
    def job(strategy):
        _, save, restore = counting(strategy, url, every=1000)
        restore()  # Or it could be one for the best model, which saves nothing after a death.
        for step in 1, 2, 3:
            save(step)
        strategy.barrier()
        if strategy.is_chief:
            signal.raise_signal(signal.SIGKILL)
        strategy.barrier()
        return save

    assert_all_raised(attempt(3, job)[1:], shoal.ReplicaLostError)
    assert stored(url) == named(3)
    assert counting(one, url)[2]() == (3, 3)


def test_a_background_save_outlasts_the_script(start, one, url):
    job = start(background=True, until=1)
    assert job.communicate(timeout=DEADLINE)[1] == ""
    assert counting(one, url, size=SIZE)[2]() == (1, 1)
    fs, root = stores.opened(url)
    assert not fs.exists(f"{root}/.lock")


def test_a_killed_job_loses_no_checkpoint_and_leaves_no_lock(start, one, url, caplog):
    job = start()
    await_the_middle_of(2, url)
    job.send_signal(signal.SIGSTOP)
    with pytest.raises(shoal.CheckpointError, match=rf"Another job \(process {job.pid} on"):
        counting(one, url, [9])
    job.kill()
    job.wait()
    assert_goes_on_from(1, one, url, caplog)


@pytest.mark.parametrize("background", [False, True])
def test_a_killed_server_loses_no_checkpoint(background, start, server, one, url, caplog):
    job = start(background)
    await_the_middle_of(2, url)
    server.kill()
    try:
        print(error := job.communicate(timeout=DEADLINE)[1])
        with pytest.raises(shoal.CheckpointError, match=r"cannot be listed.*store is up"):
            counting(one, url)[2]()
    finally:
        server.start()
    assert job.returncode == 1
    assert f"CheckpointError: Step 2 could not be saved in {url}" in error
    assert "Exception ignored" not in error
    assert_goes_on_from(1, one, url, caplog)


def test_a_frozen_server_is_given_up_on(start, server, one, url, caplog):
    job = start(SHOAL_TIMEOUT="20")
    await_the_middle_of(2, url)
    server.process.send_signal(signal.SIGSTOP)
    try:
        print(error := job.communicate(timeout=DEADLINE)[1])
    finally:
        server.process.send_signal(signal.SIGCONT)
    assert f"Step 2 could not be saved in {url}: no answer within 10 s" in error
    assert_goes_on_from(1, one, url, caplog)


@pytest.mark.parametrize(
    ("bucket", "changes", "message"),
    [
        ("misspelt", {}, "The bucket of s3://misspelt/run does not exist"),
        ("bucket", {"AWS_SECRET_ACCESS_KEY": "dummy-but-wrong"}, "PermissionError"),
        ("bucket", {"AWS_ACCESS_KEY_ID": "dummy-but-wrong"}, "PermissionError"),
        ("bucket", {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "NoCredentialsError"),
        ("user:dummy/password@bucket", {}, "s3://bucket/run cannot be"),
    ],
)
def test_a_wrong_bucket_or_key_is_no_fresh_start(bucket, changes, message, server):
    def job(strategy):
        _, save, restore = counting(strategy, f"s3://{bucket}/run", every=100)
        with pytest.raises(shoal.CheckpointError, match=message) as raised:
            restore()
        print(raised.value)
        assert "dummy" not in str(raised.value)
        save(1)

    outcomes = attempt(2, job, env=lambda rank: changes)
    assert_all_raised(outcomes, shoal.CheckpointError, message)
    assert "dummy" not in str(outcomes)
