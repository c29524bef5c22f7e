"""The manual's examples run, its links lead somewhere, and its reference matches the code."""

import inspect
import io
import json
import os
import re
import socket
import subprocess
import sys
from contextlib import ExitStack, chdir, redirect_stdout
from pathlib import Path
from typing import NamedTuple

import pytest
import typer

import shoal
from shoal.cli import app
from tests.support.harness import ROOT, outcomes, unless_failed

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(DOCS.rglob("*.md"))]
TOUR, PER_REPLICA, REFERENCE = DOCS / "tour.md", DOCS / "per-replica.md", DOCS / "reference.md"
LAUNCHING, SERVERS = DOCS / "launching.md", DOCS / "strategies/parameter-server.md"
COMMAND = re.compile(r"# Run with: (?:python|shoal run -n (\d+)(?: --[\w-]+ \d+)*) \w+\.py\b")
# These take seconds to import, or are absent. tests/integrations and tests/schedulers run them.
COSTLY_IMPORT = re.compile(r"^(?:import|from) (?:lightning|ray|transformers)\b", re.M)


class Script(NamedTuple):
    """A block that starts with its command, and the blocks that continue it."""

    page: Path
    processes: int
    text: str


def name(page):
    return str(page.relative_to(ROOT))


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)


def scripts(page):
    texts = re.split(f"^(?={COMMAND.pattern})", "\n".join(blocks(page)), flags=re.M)[2::2]
    return [Script(page, int(COMMAND.match(text)[1] or 1), text) for text in texts]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def links(page):
    """Each link within the repository, as a path and an anchor."""
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / path if path else page).resolve(), anchor


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def execute(script):
    """Run it, and return its names."""
    names = {"__name__": "__main__"}
    exec(compile(script.text, f"<example in {name(script.page)}>", "exec"), names)
    return names


def succeed(n, fn):
    return unless_failed(outcomes(n, fn))


def output_of(script, folder):
    def work():
        with chdir(folder), redirect_stdout(io.StringIO()) as output:
            execute(script)
        return output.getvalue()

    return succeed(script.processes, work)[0]


SCRIPTS = [script for page in PAGES for script in scripts(page)]


def test_every_example_starts_with_its_command_or_continues_one():
    firsts = {page: blocks(page)[0] for page in PAGES if blocks(page)}
    assert [name(page) for page, first in firsts.items() if not COMMAND.match(first)] == []
    assert firsts
    unchecked = [name(page) for page in PAGES if "```py\n" in page.read_text()]
    assert unchecked == [], "Show code that cannot run here, as on a cloud's store, as inline code."


def test_no_example_uses_a_name_from_elsewhere(tmp_path):
    for number, script in enumerate(SCRIPTS):
        (tmp_path / f"{script.page.stem}-{number}.py").write_text(script.text)
    ruff = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", "--select=F821"]
    done = subprocess.run([*ruff, tmp_path], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("page", [TOUR, PER_REPLICA], ids=name)
def test_each_loop_prints_the_same_at_any_size(page, tmp_path):
    (script,) = scripts(page)
    assert script.processes > 1
    assert output_of(script._replace(processes=1), tmp_path) == output_of(script, tmp_path) != ""


@pytest.mark.parametrize(
    "script",
    [
        script
        for script in SCRIPTS
        if script.page not in (TOUR, PER_REPLICA, LAUNCHING, SERVERS)
        and not COSTLY_IMPORT.search(script.text)
    ],
    ids=lambda script: name(script.page),
)
def test_examples_run(script, tmp_path):
    output_of(script, tmp_path)


def test_the_launched_example_runs(monkeypatch):
    """On forked processes: new interpreters take seconds, and test_launch.py starts those."""
    monkeypatch.setattr(shoal, "launch", lambda fn, n, args: succeed(n, lambda: fn(*args)))
    assert list(execute(*scripts(LAUNCHING))["weights"]) == ["weight", "bias"]


def test_the_parameter_server_example_runs():
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
        addresses = [f"127.0.0.1:{probe.getsockname()[1]}" for probe in probes]
    cluster = {"worker": addresses[:2], "ps": addresses[2:]}

    def task():
        kind, index = [("worker", 0), ("worker", 1), ("ps", 0)][int(os.environ.pop("RANK"))]
        for variable in "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_USE_AGENT_STORE":
            del os.environ[variable]
        own = {"type": kind, "index": index}
        os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": own})
        try:
            strategy = execute(*scripts(SERVERS))["strategy"]
        except SystemExit as exit:
            return exit.code
        strategy.close()  # A forked process runs no exit handlers.
        return "trained"

    assert succeed(3, task) == ["trained", "trained", 0]


def test_links_lead_to_files_and_headings():
    broken = [
        f"{name(page)}: {path}#{anchor}"
        for page in PAGES
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


def test_nothing_installs_shoal_by_name():
    """The name is not ours on PyPI."""
    by_name = re.compile(r"pip install [^`\n]*(?<![\w./-])shoal(?:\[[^]]*\])?(?![\w\[./-]| @)")
    files = [*PAGES, *(ROOT / "src").rglob("*.py"), *(ROOT / "examples").glob("*.py")]
    assert [name(file) for file in files if by_name.search(file.read_text())] == []
    assert by_name.search("pip install 'shoal[plot]'")


def test_the_tests_that_pages_name_exist():
    paths = {path for page in PAGES for path in re.findall(r"\btests/[\w/.-]*\w", page.read_text())}
    assert [path for path in paths if not (ROOT / path).exists()] == []
    assert paths


def test_the_readme_lists_every_page():
    listed = {path for path, _ in links(PAGES[0])}
    assert [name(page) for page in PAGES[1:] if page.resolve() not in listed] == []


def test_the_reference_has_every_public_name_and_flag():
    commands = typer.main.get_command(app).commands
    options = [*commands["run"].params, *commands["check"].params, *commands["doctor"].params]
    flags = [flag for option in options for flag in option.opts if flag.startswith("-")]
    members = [member for member in dir(shoal.Strategy) if not member.startswith("_")]
    words = set(re.findall(r"`([\w-]+)", REFERENCE.read_text()))
    assert [word for word in [*shoal.__all__, *members, *flags] if word not in words] == []


def test_the_reference_gives_the_arguments_in_order():
    written, actual = {}, {}
    for word, arguments in re.findall(r"`(\w+)\(([\w*, ]*)\)`", REFERENCE.read_text()):
        if thing := getattr(shoal.Strategy, word, None) or getattr(shoal, word, None):
            written.setdefault(word, re.findall(r"\w+", arguments))
            actual[word] = [p for p in inspect.signature(thing).parameters if p != "self"]
    assert written == actual != {}
