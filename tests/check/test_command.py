"""`shoal check` itself. `test_verdicts.py` has the many cases, which cost less there."""

import contextlib
import tempfile
from pathlib import Path

import pytest
from typer.testing import CliRunner

from shoal.check import jobs
from shoal.cli import app
from tests.support.harness import execute, script
from tests.support.launchers import shoal_run
from tests.support.sandboxes import can_sandbox, in_child

ENDLESS = """
    import itertools, pathlib, sys, torch, shoal
    from torch.utils.data import DataLoader

    strategy = shoal.auto_strategy()
    model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 1))
    model = torch.compile(model, backend="aot_eager")
    model, optimizer = strategy.prepare(model, torch.optim.Adam(model.parameters()))
    loader = DataLoader(torch.randn(64, 4), 8, shuffle=True, num_workers=1)
    batches = strategy.distribute_dataset(loader)
    checkpointer = shoal.Checkpointer(strategy, "saved", model=model, batches=batches)
    print("the script's own output")
    for step in itertools.count(checkpointer.restore() + 1):
        for x in batches:
            try:
                optimizer.zero_grad()
                getattr(model(x).square(), sys.argv[1])().backward()
                optimizer.step()
            except BaseException:
                pathlib.Path("caught").touch()
            checkpointer.save(step, force=True)
    """


def check(folder, *words, is_warm=False):
    words = words if can_sandbox() else ("--no-sandbox", *words)
    # A loader's workers put a socket in there, and under `folder` its path could be too long.
    with tempfile.TemporaryDirectory() as temporary:
        env = {"TMPDIR": temporary, "PYTHONDONTWRITEBYTECODE": "1"}
        if is_warm:
            with contextlib.chdir(folder):
                done = shoal_run("-n", 2, *words, command="check", **env)
        else:
            done = execute("shoal", "check", "-n", 2, *words, cwd=folder, env=env)
        assert not list(Path(temporary).glob("shoal-*"))
    assert [path.name for path in folder.iterdir()] == ["train.py"]
    return done.returncode, " ".join(done.stdout.split())


@pytest.mark.extra
@pytest.mark.slow
def test_an_endless_script_is_stopped_and_saves_nothing(tmp_path):
    script(tmp_path, ENDLESS)
    code, said = check(tmp_path, "--steps", 2, "--run-on", 0.2, "-m", "train", "mean")
    assert code == 0, said
    assert said.startswith("Same: over 2 steps, 2 replicas")
    assert "for 2 steps and 0.2 s more" in said


@pytest.mark.slow
@pytest.mark.skipif(not can_sandbox(), reason="This system allows no sandbox.")
def test_every_run_starts_from_the_users_files_and_leaves_them(tmp_path):
    text = """
    import os, torch, shoal

    model = shoal.distribute(torch.nn.Linear(4, 1))
    assert not os.path.exists("last.pt")
    model(torch.randn(8, 4)).mean().backward()
    if shoal.get_strategy().is_chief:
        torch.save(model.state_dict(), "last.pt")
        model.load_state_dict(torch.load("last.pt"))
        os.remove(__file__)
    model.weight.data -= model.weight.grad
    """
    code, said = check(tmp_path, script(tmp_path, text), is_warm=True)
    assert code == 0, said


def test_without_a_sandbox_the_script_is_not_run(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError("not permitted")

    def check_here():
        job = jobs.UserScript([str(script(tmp_path, "raise KeyError"))], 30, is_sandboxed=True)
        return jobs.check_script(job, 2, 1, 0)

    monkeypatch.setattr(jobs, "enter_sandbox", refuse)
    code, (said,) = in_child(check_here)
    assert code == 2
    assert "was not run" in said
    assert "--no-sandbox" in said


@pytest.mark.extra
@pytest.mark.slow
def test_a_summed_loss_exits_with_1(tmp_path):
    code, said = check(tmp_path, "--steps", 1, script(tmp_path, ENDLESS), "sum")
    assert code == 1, said
    assert "`Sequential.1.weight` is off by 50% of its norm" in said


@pytest.mark.slow
def test_a_failing_script_exits_with_2_and_its_traceback(tmp_path):
    code, said = check(tmp_path, script(tmp_path, "raise KeyError('no data')"))
    assert code == 2, said
    assert "line 1, in <module> raise KeyError('no data')" in said
    assert "probe.py" not in said


@pytest.mark.slow
def test_a_script_that_hangs_meets_the_deadline(tmp_path):
    path = script(tmp_path, "import time; time.sleep(999)")
    code, said = check(tmp_path, "--timeout", 1, path, is_warm=True)
    assert code == 2, said
    assert "0 of 4 optimizer steps after 1 s" in said


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("missing.py", "There is no script `missing.py`"),
        ("", "Say which script"),
        ("python train.py", "`shoal check -n 2 train.py`"),
        ("-n 1 train.py", "replicas to compare with one"),
        ("--steps 0 train.py", "--steps"),
        ("--run-on -1 train.py", "--run-on"),
        ("--timeout 0 train.py", "positive number of seconds"),
    ],
)
def test_bad_commands_are_refused_before_anything_runs(words, message):
    with pytest.raises(ValueError, match=message):  # Which the command turns into exit code 2.
        CliRunner().invoke(app, ["check", *words.split()], catch_exceptions=False)
