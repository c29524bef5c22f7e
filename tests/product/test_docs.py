"""The manual's examples run, its links lead somewhere, and its reference matches the code."""

import inspect
import io
import json
import os
import re
import socket
from contextlib import ExitStack, chdir, redirect_stdout

import pytest
import typer

import shoal
from shoal.cli import app
from tests.support.harness import ROOT, outcomes, unless_failed

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(DOCS.rglob("*.md"))]
TOUR, PER_REPLICA, REFERENCE = DOCS / "tour.md", DOCS / "per-replica.md", DOCS / "reference.md"
LAUNCHING, SERVERS = DOCS / "launching.md", DOCS / "strategies/parameter-server.md"
IN_ONE_PROCESS = {"central-storage", "clusters", "mirrored", "one-device", "replicas", "variables"}


def name(page):
    return str(page.relative_to(ROOT))


def examples(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def links(page):
    """Each link within the repository, as a path and an anchor."""
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / path if path else page).resolve(), anchor


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def execute(*pages):
    """Run the examples of some pages as one script, and return its names."""
    names = {"__name__": "__main__"}
    for page in pages:
        exec(compile(examples(page), f"<examples of {name(page)}>", "exec"), names)
    return names


def succeed(n, fn):
    return unless_failed(outcomes(n, fn))


def output_of(pages, n, folder):
    def script():
        with chdir(folder), redirect_stdout(io.StringIO()) as output:
            execute(*pages)
        return output.getvalue()

    return succeed(n, script)[0]


@pytest.mark.parametrize("page", [TOUR, PER_REPLICA], ids=name)
def test_each_loop_prints_the_same_at_any_size(page, tmp_path):
    assert output_of([page], 1, tmp_path) == output_of([page], 3, tmp_path) != ""


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if examples(p) and p not in (TOUR, PER_REPLICA, LAUNCHING, SERVERS)],
    ids=name,
)
def test_examples_run(page, tmp_path):
    is_whole_script = re.search(r"^import shoal\b", examples(page), re.M)
    processes = 1 if page.stem in IN_ONE_PROCESS else 2
    before = [path for path, _ in links(page) if path in (TOUR, PER_REPLICA)][:1]
    output_of([page] if is_whole_script else [*before, page], processes, tmp_path)


def test_the_launched_example_runs(monkeypatch):
    """On forked processes: new interpreters take seconds, and test_launch.py starts those."""
    monkeypatch.setattr(shoal, "launch", lambda fn, n, args: succeed(n, lambda: fn(*args)))
    assert list(execute(LAUNCHING)["weights"]) == ["weight", "bias"]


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
            strategy = execute(SERVERS)["strategy"]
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
