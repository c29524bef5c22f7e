"""What an installed library, and the script itself, see of the job."""

import importlib
import os
import sys
from types import ModuleType
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import shoal
from shoal.libraries import view
from tests.support.harness import outcomes, run, unless_failed

SOURCE = """
import os
import torch
import torch.distributed as dist
import shoal
from torch.distributed import is_initialized

def scale(x):
    return x * 2 if is_initialized() or dist.is_initialized() else x

def look():
    found = os.getenv("RANK"), "WORLD_SIZE" in os.environ, os.environ.copy().get("SLURM_PROCID")
    return *found, dist.is_initialized(), "MASTER_ADDR" in dict(os.environ)

def pose_as_chief():
    os.environ.setdefault("RANK", "0")
    return dict(os.environ)["RANK"], os.environ.pop("RANK"), os.getenv("RANK")

def main():
    shoal.distribute(torch.nn.Linear(2, 2))
    return look()
"""
ONE_PROCESS = None, False, None, False, True


@pytest.fixture
def package(tmp_path):
    """A function that imports a package of that name. Only "installed" has a distribution."""
    for name in "installed", "local":
        (tmp_path / f"{name}.py").write_text(SOURCE)
    (tmp_path / "installed-1.dist-info").mkdir()
    (tmp_path / "installed-1.dist-info/RECORD").write_text("installed.py,,\n")

    def load(name):
        sys.path.append(str(tmp_path))
        return importlib.import_module(name)

    return load


@pytest.mark.parametrize("group_comes", ["before", "after"])
def test_only_the_script_sees_the_job_and_its_own_group_works(package, group_comes):
    def work():
        installed, local = package("installed"), package("local")
        if group_comes == "before":
            dist.init_process_group("gloo")
        with shoal.auto_strategy() as strategy:
            os.environ["SLURM_PROCID"] = os.environ["RANK"]
            strategy.distribute(torch.nn.Linear(2, 2))
            if group_comes == "after":
                dist.init_process_group("gloo")
            dist.all_reduce(count := torch.ones(()))
            seen = installed.look(), local.look(), count.item()
        return *seen, installed.look()

    for rank, (library, script, count, after) in enumerate(unless_failed(outcomes(2, work))):
        assert library == ONE_PROCESS
        assert script == after == (str(rank), True, str(rank), True, True)
        assert count == 2


def test_an_installed_package_that_calls_distribute_is_the_script(package):
    seen = unless_failed(outcomes(2, lambda: package("installed").main()))
    assert [each[:2] for each in seen] == [("0", True), ("1", True)]


def test_what_a_library_sets_is_its_own(package):
    def work(strategy):
        strategy.distribute(torch.nn.Linear(2, 2))
        return package("installed").pose_as_chief(), os.environ["RANK"]

    assert run(2, work) == [(("0", "0", None), rank) for rank in "01"]


def test_a_library_finds_no_group_by_an_imported_name_or_when_compiled(package):
    def work():
        scale = package("installed").scale
        dist.init_process_group("gloo")
        shoal.distribute(torch.nn.Linear(2, 2))
        compiled = torch.compile(scale, backend="eager", fullgraph=True)
        return [each(torch.ones(())).item() for each in (scale, compiled)]

    assert unless_failed(outcomes(2, work)) == [[1, 1], [1, 1]]


@pytest.mark.parametrize("is_own", [False, True])
def test_the_script_sees_no_group_that_accelerate_opened(is_own, tmp_path):
    def work():
        sys.modules["accelerate"] = main = ModuleType("__main__")
        main.__file__ = str(tmp_path / "train.py")
        dist.init_process_group("gloo")
        with mock.patch.dict(sys.modules, {"__main__": main}):
            for name in [name for name in sys.modules if name.startswith(("tests", "conftest"))]:
                del sys.modules[name]  # They would count as the script's source.
            with view.hiding_the_job():
                return dist.is_initialized(), dist.get_world_size()

    (tmp_path / "train.py").write_text("dist.init_process_group()" if is_own else "Accelerator()")
    assert unless_failed(outcomes(2, work)) == [(is_own, 2)] * 2


def test_the_per_replica_loop_hides_nothing(package):
    def work(strategy):
        strategy.prepare(torch.nn.Linear(2, 2))
        return package("installed").look()[0]

    assert run(2, work) == ["0", "1"]
