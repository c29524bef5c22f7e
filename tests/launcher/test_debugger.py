"""`breakpoint()` and pdb in workers."""

import os
import time

import pytest

from tests.support.harness import script
from tests.support.terminal import Terminal

pytestmark = pytest.mark.slow


@pytest.fixture
def terminal():
    ours, theirs = os.openpty()
    terminal = Terminal(ours)
    terminal.streams = dict.fromkeys(range(3), os.ttyname(theirs))
    yield terminal
    os.close(ours)
    os.close(theirs)


def await_prompt(terminal):
    terminal.read_until(lambda lines: any(line.startswith("[0] (Pdb) ") for line in lines))


def ask(terminal, line, answer):
    await_prompt(terminal)
    terminal.type(f"{line}\n")
    terminal.read_until(lambda lines: any(answer in line for line in lines))


@pytest.mark.parametrize(
    "entry",
    [
        "breakpoint()",
        "import pdb; pdb.set_trace()",
        "import pdb\n    try: 1 / 0\n    except Exception: pdb.post_mortem()",
    ],
)
def test_the_chief_gets_the_debugger_and_the_others_pass_over_it(start, terminal, entry):
    text = f"value = 21\n    {entry}\n    print('after', value, repr(sys.stdin.read()))"
    job = start(text, "-n 2", streams=terminal.streams)
    ask(terminal, "p value * 2", "[0] 42")
    ask(terminal, "value = 5; print('set', value)", "[0] set 5")
    ask(terminal, "c", "[0] after 5 ''")
    terminal.read_until(lambda lines: any("[1] after 21 ''" in line for line in lines))
    terminal.read_until(lambda lines: any("only replica 0 gets one" in line for line in lines))
    job.ends(0)


@pytest.mark.parametrize("keys", ["q\ny\n", "\x04\x04"])  # Python 3.14 asks to confirm.
def test_quitting_the_debugger_ends_the_job(start, terminal, keys):
    job = start("breakpoint()\n    work()", "-n 2", streams=terminal.streams)
    await_prompt(terminal)
    terminal.type(keys)
    job.ends(1)


def test_without_a_terminal_the_chief_says_why_it_stops(start):
    job = start("breakpoint()\n    work()", "-n 2")
    job.ends(1, "breakpoint in train0.py has no terminal", "PYTHONBREAKPOINT=0")
    assert "BdbQuit" not in job.output


def test_without_a_terminal_another_replica_goes_on(start):
    job = start("for _ in range(3 * rank): breakpoint()", "-n 2")
    job.ends(0)
    assert job.output.count("[1] shoal: the debugger at a breakpoint in train0.py is passed") == 1


def test_no_host_times_out_while_the_chief_is_at_the_prompt(on, terminal, tmp_path):
    text = """
    import shoal
    shoal.auto_strategy().barrier()
    strategy = shoal.auto_strategy(timeout=2)
    if strategy.is_chief:
        breakpoint()
    print("sum", strategy.reduce("sum", 1))
    """
    words = [script(tmp_path, text)]
    first, second = on(0, 2, words, streams=terminal.streams), on(1, 2, words)
    await_prompt(terminal)
    time.sleep(3)
    ask(terminal, "c", "[0] sum 2")
    first.ends(0)
    second.ends(0, "[1] sum 2")
