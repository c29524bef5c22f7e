"""Workers that are forked from the template, which a script must not be able to tell from new ones.

The oracle is the same script in a new interpreter.
"""

import json
import os
import signal
from contextlib import closing

import pytest

import shoal
from _shoal_command import guess_job
from shoal.launcher.options import LaunchOptions
from shoal.launcher.supervisor import run_job
from shoal.launcher.workers.preamble import read_preamble
from shoal.launcher.workers.template import CAN_FORK, Start, Template, import_variables
from tests.support.chaos import until
from tests.support.harness import execute, script

pytestmark = pytest.mark.skipif(not CAN_FORK, reason="Workers are forked only on Linux.")

DESCRIBE = """
    import json, multiprocessing, os, random, signal, sys
    import numpy
    import torch
    was_loaded = "shoal" in sys.modules
    os.environ["CUDA_VISIBLE_DEVICES"] = "3"  # In time, as long as CUDA has not been touched.
    import shoal
    print(json.dumps({
        "was_loaded": was_loaded,
        "draws": [torch.rand(1).item(), numpy.random.rand(), random.random()],
        "variables": dict(os.environ),
        "arguments": sys.argv,
        "path": sys.path,
        "family": [os.getppid(), os.getpgrp()],
        "descriptors": len(os.listdir("/proc/self/fd")),
        "input": sys.stdin.read(),
        "handlers": [str(signal.getsignal(each)) for each in signal.Signals],
        "cores": sorted(os.sched_getaffinity(0)),
        "threads": torch.get_num_threads(),
        "sum": torch.ones(1 << 20).sum().item(),  # A thread pool from before a fork would hang.
        "cuda": [torch.cuda.is_initialized(), torch.cuda._is_in_bad_fork()],
        "is_main": sys.modules["__mp_main__"] is sys.modules["__main__"],
    }))
    sys.exit(7)
"""


@pytest.fixture(scope="module")
def template():
    with closing(Template(import_variables(1), [])) as template:
        template.preload("shoal")
        yield template


@pytest.fixture
def run(template, tmp_path):
    """Gives a script's exit code and output; or None if the template will not fork for it."""

    def run(text, template=template, is_forked=True, **variables):
        command, variables = [str(script(tmp_path, text)), "-n"], template.variables | variables
        variables["SHOAL_MAILBOX"] = os.devnull
        with (tmp_path / "log").open("w") as log:
            start = Start(["0", *command], variables, [log.fileno()] * 2, {}, os.getpgrp())
            folders, modules = read_preamble(command)
            assert modules
            process = template.fork(start, folders, bool) if is_forked else start.afresh()
        if process is None:
            return None
        until(lambda: process.poll() is not None)
        return process.poll(), (tmp_path / "log").read_text()

    return run


@pytest.mark.slow
def test_a_forked_worker_is_like_a_new_one_and_has_its_own_random_state(run):
    ends = [run(DESCRIBE, is_forked=each, RANK="1") for each in (False, True, True)]
    assert [code for code, _ in ends] == [7, 7, 7], ends
    new, first, second = found = [json.loads(output) for _, output in ends]
    assert [each.pop("was_loaded") for each in found] == [False, True, True]
    for draws in zip(*(each.pop("draws") for each in found), strict=True):
        assert len(set(draws)) == 3
    assert first == second == new


@pytest.mark.slow
def test_a_forked_workers_death_by_a_signal_is_seen(run):
    assert run("import os, torch; os.kill(os.getpid(), 9)") == (-signal.SIGKILL, "")


@pytest.mark.slow
def test_no_fork_where_torch_would_have_loaded_differently(run, tmp_path):
    assert run("import torch", TORCH_LOGS="dynamo") is None
    script(tmp_path, "", "psutil.py")  # Shoal's import would find this one.
    assert run("import torch") is None


@pytest.mark.slow
@pytest.mark.parametrize(
    "action",
    [
        "held = open(os.devnull)",  # As a CUDA context holds the driver's devices.
        "threading.Thread(target=time.sleep, args=(99,), daemon=True).start()",
        "print('A warning that every worker is to show.')",
        "raise ImportError",
    ],
)
def test_no_fork_after_an_import_that_workers_could_not_share(run, tmp_path, action):
    (site := tmp_path / "site").mkdir()
    script(site, f"import os, threading, time\n{action}", "torch.py")
    with closing(Template({**os.environ, "PYTHONPATH": str(site)}, [])) as template:
        assert run("import torch", template) is None


@pytest.mark.parametrize(
    ("start", "modules"),
    [
        ("", ["torch"]),
        ("'A docstring.'\nimport os.path, numpy as np\nfrom typing import Any\nN = 3", ["torch"]),
        ("from torch import nn\nimport shoal", ["torch", "shoal"]),
        ("import torch\ntorch.manual_seed(0)\nimport shoal", ["torch"]),
        ("import constants", ["torch"]),
        ("from package.model import Net", ["torch"]),
        ("from tqdm import tqdm\nfrom constants import *", ["torch"]),
        ("from package import *", []),
        ("import os; os.environ['OMP_NUM_THREADS'] = '3'", []),
        ("import os; os.sched_setaffinity(0, [0])", []),
        ("import logging.config; logging.config.dictConfig({'version': 1})", []),
        ("import sys; sys.stderr = sys.stdout", []),
        ("N = open(f'{__file__}.effect', 'w')", []),
        ("if False: pass", []),
        ("import settings", []),
        ("import code", []),  # The script's own, not the standard library's.
        ("from package import settings", []),
        ("import xxhash", []),
        ("import no_such_module", []),
        ("not Python", []),
    ],
)
def test_only_a_script_that_plainly_does_nothing_before_torch_is_forked(tmp_path, start, modules):
    (tmp_path / "package").mkdir()
    for name in ("settings.py", "code.py", "package/settings.py"):
        script(tmp_path, "import os; os.environ['TORCH_HOME'] = '.'", name)
    for name in ("constants.py", "package/__init__.py", "package/sizes.py"):
        script(tmp_path, "import constants\nSIZES = (1, 2)", name)
    script(tmp_path, "from . import sizes\nimport torch\nclass Net: ...", "package/model.py")
    path = script(tmp_path, f"{start}\nimport torch")
    assert read_preamble([str(path)]).modules == modules
    assert not list(tmp_path.glob("*.effect"))


@pytest.mark.parametrize(("first", "modules"), [("", ["torch"]), ("print()", [])])
@pytest.mark.parametrize("file", ["package/train.py", "package/__main__.py"])
def test_a_module_is_read_after_its_package(tmp_path, monkeypatch, first, modules, file):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "package").mkdir()
    script(tmp_path, first, "package/__init__.py")
    script(tmp_path, "import torch", file)
    module = "package.train" if "train" in file else "package"
    assert read_preamble(["-m", module]).modules == modules


def test_reading_a_script_warns_of_nothing_in_it(tmp_path, recwarn):
    assert read_preamble([str(script(tmp_path, "import torch\n'\\d'"))]).modules == ["torch"]
    assert not recwarn


def test_a_pipe_is_not_read(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert read_preamble([str(tmp_path / "pipe")]).modules == []


@pytest.fixture
def stand_ins(tmp_path, monkeypatch):
    """For torch and Shoal, which take seconds to import. Each says who imported it."""
    (site := tmp_path / "site").joinpath("torch").mkdir(parents=True)
    text = "import os, random as default_generator\nimporter = os.getpid()"
    for name in ("torch/__init__.py", "torch/_dynamo.py", "shoal.py"):
        script(site, text, name)
    monkeypatch.setenv("PYTHONPATH", str(site))


@pytest.mark.usefixtures("stand_ins")
def test_a_restart_is_forked_unless_the_script_then_sets_a_variable(tmp_path, capfd):
    text = """
        import os, pathlib, torch
        restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        print(torch.importer != os.getpid(), os.getppid())
        if restarts == 1:
            path = pathlib.Path(__file__)
            path.write_text("import os; os.environ['A'] = '1'" + path.read_text())
        restarts == 2 or os.kill(os.getpid(), 9)
    """
    assert run_job(LaunchOptions([str(script(tmp_path, text))], 1, max_restarts=2)) is None
    expected = [f"[0] {was_forked} {os.getpid()}" for was_forked in (True, True, False)]
    assert capfd.readouterr().out.splitlines() == expected


@pytest.mark.usefixtures("stand_ins")
@pytest.mark.parametrize(
    ("module", "first", "body", "was_forked"),
    [
        ("library", "", "pass", True),
        ("library", "str()", "pass", False),
        ("__main__", "str()", "pass", True),  # Workers do not run the script.
        ("__main__", "str()", "import torch", False),  # It may set a variable before that.
    ],
)
def test_a_function_is_forked_if_torch_would_load_before_it_anyway(
    tmp_path, monkeypatch, module, first, body, was_forked
):
    text = f"{first}\nimport os, torch\ndef work(): {body}; return torch.importer != os.getpid()"
    names = {"__name__": module, "__file__": script(tmp_path, text)}
    monkeypatch.syspath_prepend(tmp_path / "site")
    exec(text, names)
    assert shoal.launch(names["work"], 1) == [was_forked]


@pytest.mark.slow
def test_what_is_set_up_between_the_imports_of_torch_and_shoal_counts(tmp_path):
    text = """
        import os, sys
        import torch, logging.config
        was_forked = b"--template" in open("/proc/self/cmdline", "rb").read()
        logging.config.dictConfig({"version": 1})
        os.environ["FSSPEC_MOCK_ENDPOINT"] = "mine"
        import shoal, fsspec.config
        assert was_forked
        assert fsspec.config.conf["mock"] == {"endpoint": "mine"}
        assert not logging.getLogger("shoal").disabled
    """
    assert run_job(LaunchOptions([str(script(tmp_path, text))], 1)) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "is_loaded"),
    [("", True), ("os.environ['A'] = '1'", False), ("import logging.config", False)],
)
def test_a_restart_finds_shoal_and_the_compiler_loaded_unless_they_need_the_scripts_settings(
    tmp_path, stand_ins, setting, is_loaded
):
    text = f"""
        import os, sys, time, torch
        {setting}
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            assert "shoal" not in sys.modules
            import shoal, torch._dynamo
            time.sleep(0.5)
            sys.exit(1)
        assert ("torch._dynamo" in sys.modules) == ("shoal" in sys.modules) == {is_loaded}
    """
    assert run_job(LaunchOptions([str(script(tmp_path, text))], 2, max_restarts=1)) is None


@pytest.mark.parametrize(
    ("words", "job"),
    [
        ("train.py -n 5", (["train.py", "-n", "5"], 1)),
        ("--replicas=3 --ps 1 --max-restarts 2 -m train --help", (["-m", "train", "--help"], 4)),
        ("-n 2 --hosts a,b train.py", None),
        ("-n two train.py", None),
        ("-n 0 train.py", None),
        ("--help", None),
    ],
)
def test_the_command_guesses_the_job(words, job):
    assert guess_job(words.split()) == job


@pytest.mark.slow
def test_the_command_starts_the_template_before_it_imports_torch(tmp_path):
    probe = """
        import os, sys, _shoal_command

        def audit(event, arguments):
            if event == "subprocess.Popen":
                print("--template" in arguments[1], "torch" in sys.modules, flush=True)
                os._exit(0)

        sys.addaudithook(audit)
        _shoal_command.main()
    """
    script(tmp_path, probe, "probe.py")
    done = execute("probe", "run", script(tmp_path, "import torch"), cwd=tmp_path)
    assert done.stdout == "True False\n"
