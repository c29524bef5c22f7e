"""All that `interface.toml` lists still exists. Additions are welcome, if old calls still work."""

import builtins
import inspect
import json
import operator
import os
import tomllib
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import shoal
from tests.release.subjects import find, flags_of, public_objects
from tests.support.harness import attempt, execute, outcomes, run, script

RELEASED = tomllib.loads(Path(__file__).with_name("interface.toml").read_text())


@pytest.fixture
def objects():
    return public_objects()


def breaks(released, function):
    """Each way in which a call that fitted the `released` signature would now fail or differ."""
    old = inspect.signature(eval(f"lambda {released[1:-1]}: None")).parameters
    new = inspect.signature(function).parameters
    for position, (name, was) in enumerate(old.items()):
        now = new.get(name)
        if was.kind in (was.VAR_POSITIONAL, was.VAR_KEYWORD):
            if all(each.kind != was.kind for each in new.values()):
                yield f"{was} is gone"
        elif now is None:
            yield f"{name} is gone"
        elif now.kind not in (was.kind, was.POSITIONAL_OR_KEYWORD):
            yield f"{name} is now {now.kind.description}"
        elif was.default not in (was.empty, now.default):
            yield f"{was} is now {now}"
        if was.kind <= was.VAR_POSITIONAL and [*new][position : position + 1] != [name]:
            yield f"{name} has moved"
    for name, now in new.items():
        is_variadic = now.kind in (now.VAR_POSITIONAL, now.VAR_KEYWORD)
        if name not in old and now.default is now.empty and not is_variadic:
            yield f"{name} is new, and has no default"


@pytest.mark.parametrize(
    ("function", "is_compatible"),
    [
        (lambda a, b=1, *, c=2: None, True),
        (lambda a=0, b=1, c=2, *, d=3: None, True),
        (lambda a, b=1: None, False),
        (lambda a, b=5, *, c=2: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda a, d=0, b=1, *, c=2: None, False),
        (lambda a, b=1, *, c=2, d: None, False),
    ],
)
def test_the_comparison_tells_additions_from_breaks(function, is_compatible):
    assert (not list(breaks("(a, b=1, *, c=2)", function))) == is_compatible


def test_names_are_still_exported():
    assert set(RELEASED["names"].split()) <= set(shoal.__all__) <= set(vars(shoal))


def test_calls_still_fit(objects):
    broken = [
        f"{path}: {problem}"
        for path, released in RELEASED["signatures"].items()
        for problem in breaks(released, find(objects, path))
    ]
    assert not broken


def test_members_are_still_there(objects):
    for path, members in RELEASED["members"].items():
        for member in members.split():
            holder = find(objects, path)
            assert member in dir(holder) or hasattr(holder, member), f"{path}.{member} is gone"


def test_classes_keep_their_bases(objects):
    for base, names in RELEASED["subclasses"].items():
        for name in names.split():
            assert issubclass(objects[name], (vars(builtins) | objects)[base]), name


def test_options_keep_their_values(objects):
    for name, values in RELEASED["values"].items():
        assert set(values.split()) <= set(map(operator.attrgetter("value"), objects[name]))


def test_commands_keep_their_flags():
    commands = RELEASED["flags"]
    (listed,) = outcomes(1, lambda: {command: flags_of(command) for command in commands})
    for command, flags in commands.items():
        assert set(flags.split()) <= set(listed[command]), command


def test_the_backend_keeps_its_name():
    def work():
        dist.init_process_group(RELEASED["backend"])
        dist.all_reduce(total := torch.ones(1))
        return total.item(), dist.group.WORLD.transport

    assert outcomes(2, work) == [(2, "shm")] * 2


@pytest.mark.parametrize("name", RELEASED["environment"]["settings"].split())
def test_a_setting_is_read(name, tmp_path):
    def work(strategy):
        shoal.Checkpointer(strategy, tmp_path, count=torch.zeros(1))

    for error in attempt(2, work, env=lambda rank: {name: "nonsense"}):
        assert isinstance(error, ValueError)
        assert name in str(error) or "nonsense" in str(error)


@pytest.mark.parametrize(("rank", "size"), RELEASED["environment"]["ranks"].items())
def test_a_launchers_variables_are_read(rank, size, monkeypatch):
    job = {rank: "5", size: "2"}
    if rank == "RANK":
        job |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "2222"}
    for name, value in job.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"{rank} is 5.*{size}"):
        shoal.auto_strategy()


def test_other_programs_variables_are_still_known():
    source = "".join(path.read_text() for path in Path(shoal.__file__).parent.rglob("*.py"))
    assert [name for name in RELEASED["environment"]["known"].split() if name not in source] == []


def test_shoal_host_divides_a_machine():
    def transport(strategy):
        return repr(strategy)

    assert "gloo" not in run(2, transport, env=lambda rank: {"SHOAL_HOST": "a"})[0]
    assert "gloo" in run(2, transport, env=lambda rank: {"SHOAL_HOST": "ab"[rank]})[0]


@pytest.mark.slow
def test_workers_are_given_their_variables(tmp_path):
    path = script(tmp_path, "import json, os; print(json.dumps(dict(os.environ)))")
    done = execute("shoal", "run", "-n", 1, path, env={"SHOAL_SECRET": "ours"})
    given = json.loads(done.stdout[done.stdout.index("{") :])
    assert set(RELEASED["environment"]["given"].split()) <= given.keys() - os.environ.keys()
    assert given["SHOAL_SECRET"] == "ours"
