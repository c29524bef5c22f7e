"""Files end up as one process would leave them."""

import builtins
import ctypes
import json
import logging.handlers
import os
import pickle
import shutil
import sqlite3
import subprocess
import tarfile
import tempfile
import threading
import time
import uuid
import zipfile
from contextlib import nullcontext
from os import remove
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.data import DataLoader

import shoal
from shoal.whole.files import names
from tests.support.harness import attempt, run


class OneProcess:
    is_chief, replica_id, alone = True, 0, nullcontext
    distribute = staticmethod(lambda model: model)


def start(strategy, folder):
    """A model, and a function that trains it for a step and returns the loss as text."""
    os.chdir(folder)
    torch.manual_seed(0)
    model = strategy.distribute(nn.Linear(4, 2).double())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step():
        optimizer.zero_grad()
        (loss := model(torch.randn(6, 4).double()).square().mean()).backward()
        optimizer.step()
        return f"{loss.item():.8f}"

    return model, step


def contents(folder):
    """The text of each text file, and the size of any other."""
    return {
        str(path.relative_to(folder)): path.is_file()
        and (path.stat().st_size if path.suffix in BINARY else path.read_text())
        for path in folder.rglob("*")
    }


BINARY = (".pt", ".npy", ".npz", ".safetensors")


def plainly(script, folder):
    folder.mkdir()
    return run(1, lambda _: script(OneProcess, folder))[0], contents(folder)


def on_hosts(hosts):
    return lambda rank: {"SHOAL_HOST": hosts[rank]}


def unguarded(strategy, folder):
    os.chdir(folder)
    log, seen = logging.getLogger("files"), []
    log.addHandler(logging.FileHandler("early.log"))
    log.addHandler(logging.FileHandler("late.log", delay=True))
    log.addHandler(logging.handlers.RotatingFileHandler("turns.log", maxBytes=30, backupCount=2))
    model, step = start(strategy, folder)
    for epoch in range(6):
        loss = step()
        time.sleep(0.01 * (strategy.replica_id == epoch % 3))  # Each takes a turn at being late.
        log.warning("%s", loss)
        with tempfile.TemporaryDirectory() as own:  # Each replica has another.
            Path(own, "loss").write_text(loss)
            assert Path(own, "loss").read_text() == loss
        version = next(f"v{n}" for n in range(9) if not os.path.exists(f"v{n}"))
        os.mkdir(version)
        with pytest.raises(FileExistsError):
            os.makedirs(version)
        is_new = not Path("log.csv").exists()
        with open("log.csv", "a") as file:
            file.write("loss\n" * is_new + f"{loss}\n")
        count = json.loads(Path("count").read_text()) if epoch else 0
        Path("count").write_text(json.dumps(count + 1))

        torch.save(model.state_dict(), "new.pt")
        os.replace("new.pt", f"epoch{epoch}.pt")
        for old in sorted(Path().glob("epoch*.pt"))[:-2]:
            old.unlink()
        save_file(model.state_dict(), f"{version}/model.safetensors")
        np.save(f"{version}/bias.npy", model.bias.detach())
        np.savez(f"{version}/both.npz", bias=model.bias.detach())
        shutil.rmtree("best", ignore_errors=True)
        shutil.copytree(version, "best")
        descriptor, scratch = tempfile.mkstemp(dir="best")
        with os.fdopen(descriptor, "w") as file:
            file.write(loss)
        shutil.move(scratch, "loss.txt")
        biases = torch.load(f"epoch{epoch}.pt"), load_file("best/model.safetensors")
        biases = *biases, np.load("best/both.npz"), {"bias": np.load("best/bias.npy")}
        assert all(each["bias"].tolist() == model.bias.tolist() for each in biases)
        seen.append((version, count, Path("log.csv").read_text(), Path("loss.txt").read_text()))
    return seen


@pytest.mark.parametrize(("hosts", "transport"), [("aaa", "auto"), ("aab", "auto"), ("ab", "gloo")])
@pytest.mark.extra_for(hosts="aaa")
def test_an_unguarded_script_leaves_and_reads_what_one_process_does(hosts, transport, tmp_path):
    seen, files = plainly(unguarded, tmp_path / "plain")
    (folder := tmp_path / "job").mkdir()
    results = run(len(hosts), unguarded, folder, env=on_hosts(hosts), transport=transport)
    assert results == [seen] * len(hosts)
    assert contents(folder) == files


def in_place(strategy, folder):
    with open(folder / "early.txt", "a+") as early:
        _, step = start(strategy, folder)
        early.write("x")
    Path("list.json").write_text("[]")
    seen = []
    for epoch in range(3):
        step()
        lag = 0.02 * (strategy.replica_id == epoch)
        time.sleep(lag)
        Path("running").touch()
        Path("running").unlink()
        with open("list.json", "r+") as file:
            seen.append(rows := json.load(file))
            file.seek(0)
            json.dump([*rows, epoch], file)
        with zipfile.ZipFile("all.npz", "a") as archive:
            archive.writestr(str(epoch), "x")
        with open("log", "a+") as file:
            file.seek(0)
            seen.append(file.read())
            time.sleep(lag)
            file.write("x")
        with os.popen("cat log") as unwatched:
            seen.append(unwatched.read())
    return seen


def test_changes_in_place_are_made_once_and_a_closed_file_is_whole(tmp_path):
    seen, files = plainly(in_place, tmp_path / "plain")
    (folder := tmp_path / "job").mkdir()
    assert run(2, in_place, folder) == [seen] * 2
    assert contents(folder) == files


def separate_disks(tmp_path, hosts):
    """One path that leads to another folder on each host, and a function that mounts it."""
    (tmp_path / "disk").symlink_to("/proc/self/cwd")

    def mount(strategy):
        (folder := tmp_path / hosts[strategy.replica_id]).mkdir(exist_ok=True)
        os.getcwd = lambda: str(tmp_path / "disk")
        return folder

    return mount


def test_each_disk_gets_the_files_once(tmp_path):
    def script(strategy, folder):
        model, step = start(strategy, folder)
        os.mkdir("run")
        for _ in range(3):
            with open("run/log.txt", "a") as file:
                print(step(), file=file)
            torch.save(model.state_dict(), "run/last.pt")
            assert torch.equal(torch.load("run/last.pt")["bias"], model.bias)

    def job(strategy):
        script(strategy, mount(strategy))
        if strategy.is_chief:
            torch.save({}, "run/last.pt")
        try:
            return torch.load("run/last.pt")
        except shoal.ShoalError as error:
            return "a disk that this host does not share" in str(error)

    mount, files = separate_disks(tmp_path, "abb"), plainly(script, tmp_path / "plain")[1]
    assert run(3, job, env=on_hosts("abb")) == [{}, True, True]
    assert contents(tmp_path / "b") == files
    assert contents(tmp_path / "a")["run/log.txt"] == files["run/log.txt"]


def test_a_read_waits_for_the_chiefs_guarded_write(tmp_path):
    def job(strategy):
        model, step = start(strategy, tmp_path)
        for guard in nullcontext, strategy.alone, nullcontext:
            step()
            if strategy.is_chief:
                with guard():
                    time.sleep(0.05)
                    os.path.exists("best.pt")
                    torch.save(model.state_dict(), "best.pt")
            assert torch.equal(torch.load("best.pt")["bias"], model.bias)
        name = f"{uuid.uuid4()}.pt"  # As Lightning's tuner does.
        if strategy.is_chief:
            torch.save(7, name)
        assert os.path.isfile(name)
        assert torch.load(name) == 7
        if strategy.is_chief:
            os.remove(name)

    run(3, job)
    assert os.listdir(tmp_path) == ["best.pt"]


def test_what_only_one_replica_writes_is_written(tmp_path):
    def job(strategy):
        _, step = start(strategy, tmp_path)
        rank = strategy.replica_id
        for _ in range(2):
            step()
            with open(f"log-{rank}.txt", "a") as file:
                file.write(str(rank))
            with strategy.alone(), open("alone.txt", "a") as file:
                file.write("x")
        step()
        if rank == 1:
            Path("flag").write_text("1")
        while not os.path.exists("flag"):
            time.sleep(0.005)
        strategy.barrier()
        if rank == 2:  # By now the others may have exited.
            Path("last").write_text("2")

    run(3, job)
    logs = {f"log-{rank}.txt": str(rank) * 2 for rank in range(3)}
    assert contents(tmp_path) == logs | {"alone.txt": "x" * 6, "flag": "1", "last": "2"}


def test_a_guarded_write_waits_for_no_busy_replica_and_outlasts_torchs_barrier(tmp_path):
    def job(strategy):
        start(strategy, tmp_path)
        torch.distributed.init_process_group("gloo")
        with strategy.alone():
            while not (strategy.is_chief or os.path.exists("first")):
                time.sleep(0.005)
        if strategy.is_chief:
            Path("first").write_text("")
            os.path.exists("second") or Path("second").write_text("")
        torch.distributed.barrier()

    run(2, job, timeout=20)


def test_a_replicas_own_file_outlasts_another_strategys_barrier(tmp_path):
    def job(strategy):
        other = shoal.MultiWorkerMirroredStrategy(["cpu"])
        start(strategy, tmp_path)
        if not strategy.is_chief:
            Path("own").write_text("")
        other.barrier()
        other.close()

    run(2, job, timeout=20)
    assert [path.name for path in tmp_path.rglob("own")] == ["own"]


def test_a_folder_with_the_time_in_its_name_is_the_chiefs(tmp_path):
    def job(strategy):
        _, step = start(strategy, tmp_path)
        folder = Path(time.strftime("%Y-%m-%d_%H-%M-%S", time.localtime(now + strategy.replica_id)))
        folder.mkdir()
        (folder / "loss").write_text(loss := step())
        (folder / f"own-{strategy.replica_id}").write_text("")
        assert (folder / "loss").read_text() == loss

    now = time.time()
    run(2, job)
    (folder,) = tmp_path.iterdir()
    assert sorted(os.listdir(folder)) == ["loss", "own-0", "own-1"]


def test_only_times_are_taken_out_of_names():
    for form in "%Y%m%d-%H%M%S", "%Y-%m-%d/%H-%M-%S", "%b%d_%H-%M-%S", "%s", "%Y%m%d%H%M%S":
        assert names.timeless(f"/a/{time.strftime(form)}/log-1") == "/a/*/log-1"
        assert names.timeless(f"/a/{time.strftime(form)}_1.txt") == "/a/*_1.txt"
    for path in "/seed-42", "/2019-03-04_10-00-01", f"/log-{os.getpid()}", time.strftime("/%F_01"):
        assert names.timeless(path) == path


def test_threads_write_once_and_loader_workers_are_left_alone(tmp_path):
    def append(name):
        with open(name, "a") as file:
            file.write("x")
        return 0

    def job(strategy):
        _, step = start(strategy, tmp_path)
        for _ in range(3):
            step()
            (thread := threading.Thread(target=append, args=["thread"])).start()
            thread.join()
        list(DataLoader(["worker"], None, num_workers=1, collate_fn=append))

    run(2, job)
    assert contents(tmp_path) == {"thread": "xxx", "worker": "xx"}


def test_tensorboard_leaves_one_file_of_events(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")

    def job(strategy):
        from torch.utils.tensorboard import SummaryWriter

        early = SummaryWriter(tmp_path / "early")
        _, step = start(strategy, tmp_path)
        with early, SummaryWriter("late") as late:
            for count in range(3):
                early.add_scalar("loss", float(step()), count)
                late.add_scalar("loss", 0, count)

    run(2, job)
    for name in "early", "late":
        (file,) = (tmp_path / name).iterdir()
        scalars = events.EventAccumulator(str(file)).Reload().Scalars("loss")
        assert [each.step for each in scalars] == [0, 1, 2]


def through_other_code(strategy, folder):
    from tokenizers import Tokenizer, models

    _, step = start(strategy, folder)
    seen = []
    for epoch in range(3):
        loss = step()
        time.sleep(0.01 * (strategy.replica_id == epoch))
        if not os.path.exists("out"):
            seen.append(os.system("mkdir out"))
        seen.append(subprocess.call(f"echo {loss} >> out/log; exit 3", shell=True))
        tee = subprocess.run(["tee", "-a", "out/log"], input=b"\xc3\xa9\n", capture_output=True)
        seen += [tee.stdout, subprocess.check_output(["cat", "out/log"], text=True)]
        with pytest.raises(subprocess.CalledProcessError):
            subprocess.run(["mkdir", "out"], check=True, stderr=subprocess.DEVNULL)
        with pytest.raises(FileNotFoundError):
            subprocess.run(["./absent"])
        with tempfile.TemporaryFile() as own:
            subprocess.run(["echo", loss], stdout=own)
            seen.append(os.pread(own.fileno(), 99, 0))
        torch.jit.save(torch.jit.trace(nn.Linear(2, 2), torch.ones(2)), "traced")
        seen.append(torch.jit.load("traced").bias.tolist())
        Tokenizer(models.WordLevel({loss: 0})).save("tokenizer.json")
        seen.append(Tokenizer.from_file("tokenizer.json").get_vocab())
        with tarfile.open("all.tar", "x") as archive:  # It has a name of its own for `open`.
            archive.add("out")
        remove("all.tar")
        remove("traced")
    return seen


@pytest.mark.slow
def test_programs_and_compiled_savers_act_once(tmp_path):
    seen, files = plainly(through_other_code, tmp_path / "plain")
    (folder := tmp_path / "job").mkdir()
    assert run(3, through_other_code, folder) == [seen] * 3
    assert contents(folder) == files


def test_a_program_that_is_told_its_replica_runs_on_each(tmp_path):
    def job(strategy):
        start(strategy, tmp_path)
        os.system("echo > shell-$RANK")
        subprocess.run("echo > $NAME", shell=True, env={"NAME": f"env-{strategy.replica_id}"})

    run(2, job)
    assert sorted(os.listdir(tmp_path)) == ["env-0", "env-1", "shell-0", "shell-1"]


def in_a_library_loaded_late(name):
    with tempfile.TemporaryDirectory() as own:
        source = b'#include <stdio.h>\nvoid save(char *name) { fclose(fopen(name, "a")); }'
        command = ["gcc", "-shared", "-fPIC", "-Wl,-z,now", "-xc", "-", "-o", f"{own}/late.so"]
        subprocess.run(command, input=source, check=True)
        ctypes.CDLL(f"{own}/late.so").save(name.encode())


BEYOND_REACH = {
    "C++": lambda name: torch._C.PyTorchFileWriter(name).write_end_of_file(),
    "a late library": in_a_library_loaded_late,
    "a program": lambda name: subprocess.Popen(f"echo x >>{name}", shell=True).wait(),
    "SQLite": lambda name: sqlite3.connect(name).close(),
}


@pytest.mark.parametrize("writer", BEYOND_REACH)
def test_a_writer_beyond_reach_is_an_error_only_where_replicas_clash(writer, tmp_path):
    def job(strategy):
        _, step = start(strategy, tmp_path)
        write = BEYOND_REACH[writer]
        write(f"own-{strategy.replica_id}")
        for _ in range(2 * strategy.is_chief):
            write("guarded")
        step()
        write("shared")

    chiefs, other = attempt(2, job)
    assert chiefs is None
    assert isinstance(other, shoal.ShoalError)
    assert "shared" in str(other)
    assert "is_chief" in str(other)
    assert sorted(os.listdir(tmp_path)) == ["guarded", "own-0", "own-1", "shared"]


def test_a_wait_for_a_file_has_a_deadline(tmp_path):
    def job(strategy):
        start(strategy, tmp_path)
        time.sleep(30 * strategy.is_chief)
        Path("log").write_text("")

    error = attempt(2, job, timeout=2, wait_for=[1])[1]
    assert isinstance(error, shoal.StallError)
    assert "log" in str(error)


def test_a_data_set_is_read_without_waiting(tmp_path):
    for number in range(40):
        (tmp_path / f"{number}.txt").write_text("")

    def job(strategy):
        start(strategy, tmp_path)
        for number in range(40):
            if strategy.is_chief and number == 32:
                with strategy.alone():
                    while not os.path.exists("done"):
                        time.sleep(0.005)
            Path(f"{number}.txt").read_text()
        with strategy.alone():
            Path("done").touch()

    run(2, job, timeout=20)


def test_a_trial_writes_nothing_and_the_watch_lasts_from_distribute_to_close(tmp_path):
    class Noting(nn.Linear):
        def forward(self, x):
            with open("calls", "a") as file:
                file.write("x")
            return super().forward(x)

    def job(strategy):
        os.chdir(tmp_path)
        plain = builtins.open, os.stat
        strategy.prepare(nn.Linear(2, 2))
        assert (builtins.open, os.stat) == plain
        strategy.distribute(Noting(2, 2))(torch.ones(4, 2))
        assert pickle.loads(pickle.dumps(os.stat)) is plain[1]
        strategy.close()
        assert (builtins.open, os.stat) == plain
        assert "shoal-files" not in [thread.name for thread in threading.enumerate()]

    run(2, job)
    assert contents(tmp_path) == {"calls": "x"}
