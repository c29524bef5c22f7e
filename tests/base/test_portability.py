"""Systems and devices other than Linux and CUDA, as far as they can be imitated here."""

import ast
import errno
import fcntl
import importlib
import mmap
import os
import runpy
import signal
import stat
import sys
from pathlib import Path

import pytest
import setuptools
import torch
from torch.utils._device import _device_constructors

import shoal
from tests.support.harness import ROOT, outcomes, unless_failed
from tests.support.models import Plain, assert_same_as_one_process, everything, fit, loader, network

ALONE = {"RANK": "", "WORLD_SIZE": ""}
NOT_ON_WINDOWS = {
    os: "fork register_at_fork killpg setsid getpgid getuid memfd_create posix_fallocate openpty "
    "sched_getaffinity sched_yield uname pread pwrite O_PATH O_NOFOLLOW O_DIRECTORY O_CLOEXEC",
    signal: "SIGKILL SIGUSR1 SIGUSR2 SIGHUP SIGQUIT SIGCHLD SIGCONT SIGSTOP SIGALRM SIGPIPE "
    "SIGWINCH pthread_sigmask siginterrupt setitimer alarm",
    mmap: " ".join(name for name in vars(mmap) if name.startswith(("MAP_", "MADV_", "PROT_"))),
}


def shoal_as_on_windows():
    """Import Shoal afresh, in a process that has only what Windows documents."""
    importlib.import_module("shoal.cli")  # Other libraries have their own ways with Windows.
    for name in [name for name in sys.modules if name.partition(".")[0] == "shoal"]:
        del sys.modules[name]
    for module, names in NOT_ON_WINDOWS.items():
        for name in names.split():
            vars(module).pop(name, None)
    absent = "fcntl resource termios pty tty pwd grp shoal.groups._kernel"
    sys.modules.update(dict.fromkeys([*absent.split(), "shoal.step.batch_norm._batch_norm"]))
    real_open, real_fsync = os.open, os.fsync

    def open_no_folder(path, flags, *args, **kwargs):
        descriptor = real_open(path, flags, *args, **kwargs)
        is_ours = sys._getframe(1).f_globals["__name__"].startswith("shoal.")
        if is_ours and stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise PermissionError(errno.EACCES, "Permission denied")
        return descriptor

    def fsync_if_writable(descriptor):
        if not fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE:
            raise OSError(errno.EBADF, "Bad file descriptor")
        real_fsync(descriptor)

    os.open, os.fsync, sys.platform = open_no_folder, fsync_if_writable, "win32"
    importlib.import_module("shoal.cli")
    return sys.modules["shoal"]


def trainable(strategy):
    model = network(width=8)
    return strategy.prepare(model, torch.optim.AdamW(model.parameters()))


def test_on_windows_one_replica_trains_saves_and_resumes(tmp_path):
    def work():
        shoal = shoal_as_on_windows()
        assert not sys.modules["shoal.groups.bootstrap"].HAS_KERNEL
        for step, background in enumerate([False, True, False]):
            with shoal.auto_strategy() as strategy:
                model, optimizer = trainable(strategy)
                checkpointer = shoal.Checkpointer(
                    strategy,
                    tmp_path,
                    model=model,
                    optimizer=optimizer,
                    keep=1,
                    background=background,
                )
                assert checkpointer.restore() == step
                fit(model, optimizer, strategy.distribute_dataset(loader()), epochs=1)
                checkpointer.save(step + 1)
                strategy.store.save("note", torch.ones(3))
        assert [path.name for path in tmp_path.glob("step-*")] == ["step-000000003"]
        assert shoal.distribute(torch.nn.Linear(2, 1))(torch.ones(3, 2)).shape == (3, 1)

        with pytest.raises(shoal.ShoalError, match="cannot start a job on Windows"):
            shoal.launch(print, 2)
        return everything(model, optimizer)

    results = unless_failed(outcomes(1, work, env=lambda rank: ALONE))
    assert_same_as_one_process(results, fit(*trainable(Plain()), loader(), epochs=3))


@pytest.mark.slow
def test_on_windows_nothing_is_compiled(monkeypatch):
    given = {}
    monkeypatch.setattr(setuptools, "setup", given.update)
    monkeypatch.setattr(sys, "platform", "win32")
    runpy.run_path(ROOT / "setup.py")
    assert given["ext_modules"] == []


@pytest.mark.parametrize("kind", ["mps", "xpu"])
def test_one_replica_takes_any_accelerator_and_keeps_its_random_state(kind, monkeypatch, tmp_path):
    # A process's first strategy seeds the device through a generator that cannot be imitated.
    shoal.OneDeviceStrategy("cpu").close()
    generator, module = torch.Generator().manual_seed(5), getattr(torch, kind)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device(kind))
    monkeypatch.setattr(module, "get_rng_state", lambda device: generator.get_state())
    monkeypatch.setattr(module, "set_rng_state", lambda state, device: generator.set_state(state))
    with shoal.auto_strategy() as strategy:
        assert strategy.device.type == kind
        checkpointer = shoal.Checkpointer(strategy, tmp_path, model=torch.nn.Identity())
        checkpointer.save(1)
        drawn = torch.rand((), generator=generator)
        checkpointer.restore()
        assert torch.rand((), generator=generator) == drawn


def test_every_tensor_that_shoal_makes_names_its_device():
    """The user may have changed torch's default."""
    factories = {f"torch.{factory.__name__}" for factory in _device_constructors()}
    source = Path(shoal.__file__).parent
    unnamed = [
        f"{path.relative_to(source)}:{node.lineno}"
        for path in source.rglob("*.py")
        if "bench" not in path.relative_to(source).parts  # Its models stand for the user's.
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call)
        and ast.unparse(node.func) in factories
        and "device" not in [keyword.arg for keyword in node.keywords]
    ]
    assert unnamed == []
