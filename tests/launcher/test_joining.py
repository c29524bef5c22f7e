"""What `shoal run` says of a job as it starts, and of a script that never joins one."""

import os
import sys
from contextlib import suppress

import pytest

from shoal.cluster.mailbox import Mailbox
from shoal.launcher.workers import worker
from tests.support.harness import outcomes, script, unless_failed
from tests.support.launchers import shoal_run

pytestmark = pytest.mark.slow

TRAINS = "import torch\ntorch.nn.Linear(2, 1)(torch.ones(2)).backward()\n"
WITH_OWN_GROUP = """
torch.distributed.init_process_group("gloo")
torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""
WITH_SHOAL = """
import shoal
shoal.auto_strategy(transport="gloo").close()
shoal.auto_strategy(transport="gloo").close()
"""


def said_by_workers(folder, text, n=2):
    """Each worker's standard error and failure, without the seconds that a launcher takes."""
    path, mailbox = script(folder, text), Mailbox(folder / "mailbox")
    mailbox.path.write_bytes(b"")

    def work():
        log = folder / f"log-{(rank := int(os.environ['RANK']))}"
        sys.argv = ["worker.py", str(rank), str(path)]
        with log.open("w") as sys.stderr, open(os.devnull) as sys.stdin, suppress(SystemExit):
            worker.main()
        return log.read_text() + (mailbox.read("failure", rank) or [""])[-1]

    variables = {"SHOAL_RUN": "1", "SHOAL_MAILBOX": str(mailbox.path)}
    return unless_failed(outcomes(n, work, env=lambda _: variables))


def test_one_line_says_what_the_job_is(tmp_path):
    said = said_by_workers(tmp_path, TRAINS + WITH_SHOAL)
    assert said == ["shoal: 2 replicas on cpu, transport gloo.\n", ""]
    (said,) = said_by_workers(tmp_path, WITH_SHOAL, n=1)
    assert said == "shoal: 1 replica on cpu, so no transport. For more, use `shoal run -n 4`.\n"


@pytest.mark.slow
def test_a_script_that_trains_without_shoal_fails(tmp_path):
    done = shoal_run("-n", 2, script(tmp_path, TRAINS + "raise SystemExit(0)"))
    assert done.returncode == 1
    assert done.stderr.count("Add `model = shoal.distribute(model)`") == 1


@pytest.mark.parametrize(
    ("text", "n"),
    [
        (TRAINS, 1),
        (TRAINS.replace(".backward()", ""), 2),
        (TRAINS + WITH_OWN_GROUP, 2),
        (TRAINS + "import os\nos.environ['SHOAL_TRAIN_ALONE'] = '1'", 2),
    ],
    ids=["one process", "it does not train", "torch.distributed", "it is meant"],
)
def test_other_scripts_need_no_shoal(tmp_path, text, n):
    assert not any(said_by_workers(tmp_path, text, n))


def test_a_traceback_too_long_for_the_mailbox_is_shown_whole(tmp_path):
    done = shoal_run(script(tmp_path, "raise KeyError('first' + '\\U0001f41f' * 20_000 + 'last')"))
    assert done.returncode == 1
    assert "[0] KeyError: 'first" in done.stderr
    assert "replica 0 failed" in done.stderr
    assert done.stderr.endswith("last'\n")


def test_a_note_that_is_too_long_leaves_the_last_one(tmp_path):
    (mailbox := Mailbox(tmp_path / "mailbox")).path.touch()
    assert mailbox.write("failure", "short")
    assert not mailbox.write("failure", "long" * 20_000)
    assert mailbox.read("failure") == "short"


def test_input_gets_a_hint(tmp_path):
    assert "Pass the value as an argument" in said_by_workers(tmp_path, "input()", n=1)[0]


@pytest.mark.parametrize(
    ("text", "n"),
    [
        ("dist.init_process_group('no such backend')\nimport shoal", 1),
        ("import shoal\ndist.init_process_group('gloo')\ndist.barrier()\nassert False", 2),
    ],
    ids=["it cannot form its group", "it fails after that"],
)
def test_a_scripts_own_ddp_code_gets_a_hint(tmp_path, text, n):
    for said in said_by_workers(tmp_path, f"import torch.distributed as dist\n{text}", n):
        assert "its own DDP code" in said


@pytest.mark.parametrize(
    ("text", "n", "has_hint"),
    [
        ("os.makedirs(here)", 2, True),
        ("shutil.rmtree(here + '/gone')", 2, True),
        ("open(here + '/gone')", 2, False),
        ("os.mkdir(here)", 1, False),
        ("shoal.distribute(torch.nn.ReLU())\nos.mkdir(here)", 2, False),
    ],
)
def test_a_path_that_another_replica_may_have_changed_gets_a_hint(tmp_path, text, n, has_hint):
    text = f"import os, shutil, shoal, torch\nhere = os.path.dirname(__file__)\n{text}"
    said = said_by_workers(tmp_path, text, n)[0]
    assert "Error: [Errno" in said
    assert ("Call `shoal.distribute` before" in said) == has_hint


@pytest.mark.parametrize(
    "calls",
    ["DDP(distribute(model))", "distribute(DDP(model))", "kept = DDP(model); distribute(model)"],
)
def test_a_model_cannot_have_both_ddp_and_shoal(tmp_path, calls):
    text = f"""
    import torch, torch.distributed as dist
    from shoal import distribute
    from torch.nn.parallel import DistributedDataParallel as DDP

    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    model = torch.nn.Linear(2, 1)
    {calls}
    """
    for said in said_by_workers(tmp_path, text):
        assert "Shoal takes the place of DistributedDataParallel" in said
