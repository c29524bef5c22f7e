"""Workers that are forked from the template, which a script must not be able to tell from new ones.

The oracle is the same script in a new interpreter.
"""

import json
import os
import signal
from contextlib import closing

import pytest

from shoal.launcher import head_start
from shoal.launcher.plan import Plan
from shoal.launcher.supervisor import run_job
from shoal.launcher.template import CAN_FORK, Start, Template, import_variables, rehearse
from tests.support.harness import DEADLINE, script

pytestmark = pytest.mark.skipif(not CAN_FORK, reason="Workers are forked only on Linux.")

DESCRIBE = """
    import json, multiprocessing, os, random, signal, sys
    import numpy
    was_loaded = "torch" in sys.modules
    import torch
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
        with (tmp_path / "log").open("w") as log:
            arguments = [str(tmp_path / "failure.json"), *command]
            start = Start(arguments, variables, [log.fileno()] * 2, {}, os.getpgrp())
            (rehearsal,) = rehearse(command, [variables])
            assert rehearsal is not None
            process = template.fork(start, rehearsal, bool) if is_forked else start.afresh()
        if process is None:
            return None
        process.wait(DEADLINE)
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
    script(tmp_path, f"import os, threading, time\n{action}", "torch.py")
    script(tmp_path, "", "shoal.py")
    with closing(Template({**os.environ, "PYTHONPATH": str(tmp_path)}, [])) as template:
        assert run("import torch", template) is None


@pytest.mark.slow
def test_a_rehearsal_stops_short_of_any_variable_or_effect(tmp_path):
    changed = ["OMP_NUM_THREADS", "MKL_CBWR", "CUDA_VISIBLE_DEVICES", "PYTORCH_CUDA_ALLOC_CONF"]
    suited = {
        **{f"os.environ['{name}'] = '3'": False for name in changed},
        "import settings": False,
        "del os.environ['OMP_NUM_THREADS']": False,
        "os.environ.setdefault('OMP_NUM_THREADS', '3')": True,
        "os.environ['RANK'] == '1' and os.putenv('TORCH_LOGS', 'all')": False,
        "os.environ['RANK'] == '0' and os.putenv('TORCH_LOGS', 'all')": True,
        "print(open(__file__).read())": True,
        "open(f'{__file__}.effect', 'w')": False,
        "os.mkdir(f'{__file__}.effect')": False,
        "os.system(f'touch {__file__}.effect')": False,
        "import ctypes; ctypes.CDLL(None).setenv(b'MKL_CBWR', b'AUTO', 1)": False,
        "raise ValueError": False,
        "import logging.config": False,
        "import logging; logging.getLogger('torch').setLevel(10)": False,
        "import logging; logging.basicConfig(); logging.getLogger(__name__)": True,
        "import warnings; warnings.simplefilter('error')": False,
        "import sys; sys.stderr = sys.stdout": False,
    }
    script(tmp_path, "import os; os.environ['TORCH_HOME'] = '.'", "settings.py")
    variables = {"OMP_NUM_THREADS": "1", "RANK": "1", "PATH": os.defpath}
    for line, is_suited in suited.items():
        command = [str(script(tmp_path, f"import os\n{line}\nimport torch"))]
        assert (rehearse(command, [variables]) != [None]) == is_suited, line
    assert not list(tmp_path.glob("*.effect"))


@pytest.mark.slow
def test_a_restart_is_forked_unless_the_script_then_sets_a_variable(start):
    text = """
    print(f"start {restarts} was forked: {'torch' in sys.modules}, by {os.getppid()}")
    if restarts == 2:
        os.environ["OMP_NUM_THREADS"] = "2"
    import torch
    print(f"start {restarts} has {torch.get_num_threads()} threads")
    restarts == 2 or die()
    """
    launcher = start(text, "-n 1 --max-restarts 2")
    launcher.ends(
        0,
        f"start 0 was forked: True, by {launcher.process.pid}",
        "start 1 was forked: True",
        "start 1 has 1 threads",
        "start 2 was forked: False",
        f"start 2 has {min(2, os.cpu_count())} threads",
    )
    assert launcher.output.count("was forked") == 3


@pytest.mark.slow
def test_what_is_set_up_between_the_imports_of_torch_and_shoal_counts(tmp_path):
    text = """
        import os, sys
        was_forked = "torch" in sys.modules
        import torch, logging.config
        logging.config.dictConfig({"version": 1})
        os.environ["FSSPEC_MOCK_ENDPOINT"] = "mine"
        import shoal, fsspec.config
        assert was_forked
        assert fsspec.config.conf["mock"] == {"endpoint": "mine"}
        assert not logging.getLogger("shoal").disabled
    """
    assert run_job(Plan([str(script(tmp_path, text))], 1)) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "is_loaded"),
    [("", True), ("os.environ['A'] = '1'", False), ("import logging.config", False)],
)
def test_a_restart_finds_shoal_and_the_compiler_loaded_unless_they_need_the_scripts_settings(
    tmp_path, monkeypatch, setting, is_loaded
):
    (tmp_path / "torch").mkdir()  # Stand-ins, since the real ones take seconds to import.
    script(tmp_path, "import random as default_generator", "torch/__init__.py")
    script(tmp_path, "", "torch/_dynamo.py")
    script(tmp_path, "", "shoal.py")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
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
    assert run_job(Plan([str(script(tmp_path, text))], 2, max_restarts=1)) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "processes"),
    [
        ("train.py -n 5", 1),
        ("--replicas=3 --ps 1 --max-restarts 2 -m train --help", 4),
        ("-n 2 --hosts a,b train.py", None),
        ("-n two train.py", None),
        ("-n 0 train.py", None),
        ("--help", None),
    ],
)
def test_the_head_start_guesses_the_number_of_processes(words, processes):
    assert head_start.guess_processes(words.split()) == processes
