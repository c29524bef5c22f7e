"""The manual's examples run, its links lead somewhere, and every public name is in it."""

import io
import json
import os
import re
import subprocess
import sys
from contextlib import chdir, redirect_stdout
from pathlib import Path
from typing import NamedTuple

import pytest
import typer

import shoal
from shoal.cli import app
from tests.support.harness import ROOT, outcomes, unless_failed
from tests.support.ports import free_port

DOCS = ROOT / "docs"
PAGES = [ROOT / f"{page}.md" for page in ("README", "CONTRIBUTING", "CHANGELOG")]
PAGES += sorted(DOCS.glob("*.md"))
START, RESUME, PER_REPLICA = DOCS / "index.md", DOCS / "checkpoints.md", DOCS / "per-replica.md"
COMMAND = re.compile(r"# Run with: (?:python|shoal run -n (\d+)(?: --ps \d+)?) (\w+\.py\b.*)")
# These take seconds to import, or are absent. tests/integrations and tests/schedulers run them.
COSTLY_IMPORT = re.compile(r"^(?:import|from) (?:lightning|ray|transformers)\b", re.M)


class Script(NamedTuple):
    """A block that starts with its command, and the blocks that continue it."""

    page: Path
    processes: int
    argv: list[str]
    text: str


def name(page):
    return str(page.relative_to(ROOT))


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)


def scripts(page):
    texts = re.split("^(?=# Run with: )", "\n".join(blocks(page)), flags=re.M)[1:]
    commands = map(COMMAND.match, texts)
    return [Script(page, int(found[1] or 1), found[2].split(), found.string) for found in commands]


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
        sys.argv = script.argv
        with chdir(folder), redirect_stdout(io.StringIO()) as output:
            execute(script)
        return output.getvalue()

    return succeed(script.processes, work)[0]


SCRIPTS = [script for page in PAGES for script in scripts(page)]
(LAUNCHED,) = [script for script in SCRIPTS if "shoal.launch(" in script.text]
(WITH_SERVER,) = [script for script in SCRIPTS if " --ps " in script.text]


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


@pytest.mark.parametrize("page", [START, PER_REPLICA], ids=name)
def test_each_loop_prints_the_same_at_any_size(page, tmp_path):
    (script,) = scripts(page)
    assert script.processes > 1
    assert output_of(script._replace(processes=1), tmp_path) == output_of(script, tmp_path) != ""


def test_the_resumed_job_prints_what_its_page_shows(tmp_path):
    (script,) = scripts(RESUME)
    runs = re.findall(r"^\$ shoal run -n (\d+) (.*)\n((?:\[0\] .*\n)+)", RESUME.read_text(), re.M)
    assert len(runs) == 2
    for processes, words, shown in runs:
        run = script._replace(processes=int(processes), argv=words.split())
        assert output_of(run, tmp_path) == shown.replace("[0] ", "")


@pytest.mark.parametrize(
    "script",
    [
        script
        for script in SCRIPTS
        if script.page not in (START, PER_REPLICA, RESUME)
        and script not in (LAUNCHED, WITH_SERVER)
        and not COSTLY_IMPORT.search(script.text)
    ],
    ids=lambda script: name(script.page),
)
def test_examples_run(script, tmp_path):
    output_of(script, tmp_path)


def test_the_launched_example_runs(monkeypatch):
    """On forked processes: new interpreters take seconds, and test_launch.py starts those."""
    monkeypatch.setattr(shoal, "launch", lambda fn, n, args: succeed(n, lambda: fn(*args)))
    assert list(execute(LAUNCHED)["weights"]) == ["weight", "bias"]


def test_the_parameter_server_example_runs():
    addresses = [f"127.0.0.1:{free_port()}" for _ in range(3)]
    cluster = {"worker": addresses[:2], "ps": addresses[2:]}

    def task():
        kind, index = [("worker", 0), ("worker", 1), ("ps", 0)][int(os.environ.pop("RANK"))]
        for variable in "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_USE_AGENT_STORE":
            del os.environ[variable]
        own = {"type": kind, "index": index}
        os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": own})
        try:
            strategy = execute(WITH_SERVER)["strategy"]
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


def test_the_index_of_examples_lists_them_all():
    assert {path for path, _ in links(DOCS / "examples.md")} == set(ROOT.glob("examples/*.py"))


def test_the_reference_has_every_public_name():
    documented = re.findall(r"^::: shoal\.(\w+)$", (DOCS / "reference.md").read_text(), re.M)
    assert sorted(documented) == sorted(word for word in shoal.__all__ if word != "__version__")


def test_the_manual_has_every_flag():
    commands = typer.main.get_command(app).commands
    options = [option for each in ("run", "check", "doctor") for option in commands[each].params]
    spellings = [{*option.opts, *option.secondary_opts} for option in options]
    flags = [each for each in spellings if min(each).startswith("-")]
    manual = " ".join(page.read_text() for page in DOCS.glob("*.md"))
    written = set(re.findall(r"(?<![\w-])-[\w-]+", manual))
    assert [each for each in flags if not each & written] == []


def test_the_manual_stays_short():
    files = [ROOT / "README.md", *DOCS.rglob("*.*")]
    assert sum(len(file.read_bytes().split()) for file in files) <= 20_000
