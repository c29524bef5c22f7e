"""What Shoal borrows from other libraries holds, is all checked, and stays in its place."""

import ast
import functools
import importlib
import os
import sys
import types

import pytest
import torch

from shoal.cli.doctor import doctor
from shoal.contracts import HOLDS, run_contracts
from shoal.contracts.names import SOURCE, borrowed_in, defined_in
from shoal.strategies.sharded import OLDEST_TORCH
from tests.support.harness import outcomes, unless_failed

PYTHONS_OWN = {
    *("_exit", "_getframe", "_current_frames", "_register_atexit", "_run_module_as_main"),
    *("_replace", "_asdict", "_fields", "_make", "_CacheInfo", "_SimpleCData"),
}
MADE_OTHERWISE = {"_kernel", "_twister", "_lookout", "_addresses", "_for_each"}
# Their contracts read the names from these files, and look for each in the library.
CHECKED_BY_NAME = ("fsdp.py", "sharding.py", "distributed.py", "pretrained.py", "trainer.py")
CHECKED_BY_NAME += ("generation.py",)


@functools.cache
def trees(pattern):
    paths = sorted(SOURCE.glob(pattern))
    return {path.relative_to(SOURCE).as_posix(): ast.parse(path.read_text()) for path in paths}


def mentioned_in(tree):
    return {getattr(node, "attr", getattr(node, "id", None)) for node in ast.walk(tree)} - {None}


@pytest.mark.slow
def test_every_contract_holds():
    results = run_contracts()
    if torch.__version__ < OLDEST_TORCH:
        assert results.pop("fsdp_trains_as_one_process_does").startswith("skipped")
    assert {name: outcome for name, outcome in results.items() if outcome != HOLDS} == {}
    assert "lightning_calls_its_hooks" in results


@pytest.mark.slow
def test_the_doctor_names_what_a_new_torch_has_removed_changed_or_crashes_on(monkeypatch, capsys):
    change = """if True:
        import os, torch
        del torch._C._storage_address
        torch._C._increment_version = lambda tensors: None
        torch._fused_sgd_ = lambda *_, **__: os._exit(9)
        from shoal.contracts.__main__ import main
        main("borrowed_names_exist", "changes_are_counted_unless_hidden",
             "fused_kernels_match_the_optimizers", "a_loss_shows_its_denominators")"""
    module = sys.modules[doctor.__module__]
    monkeypatch.setattr(module, "run_contracts", lambda: run_contracts("-c", change))
    with pytest.raises(module.ShoalError, match=r"relies on: borrowed_.*, changes_.*, fused_"):
        doctor()
    said = capsys.readouterr().out
    for phrase in (
        "`torch._C._storage_address`",
        "version(tensor) == 2",
        "status 9",
        "1 of 4 hold",
    ):
        assert phrase in said


def test_private_names_are_used_only_where_contracts_look_for_them():
    places = (
        "compat/",
        "contracts/",
        "integrations/transformers_arguments",
        "integrations/lightning",
    )
    places += (
        "launcher/workers/worker_gpu.py",
    )  # It cannot import Shoal, so it repeats `when_cuda_starts`.
    others = {path: tree for path, tree in trees("**/*.py").items() if not path.startswith(places)}
    defined = {path: defined_in(tree) for path, tree in others.items()}
    # A name of another file of Shoal's is no excuse if torch has one like it.
    torchs = {*dir(torch), *dir(torch.Tensor), *dir(torch.nn.Module())}
    ours = PYTHONS_OWN.union(*defined.values(), MADE_OTHERWISE) - torchs
    found = {path: borrowed_in(tree, set()) - ours - defined[path] for path, tree in others.items()}
    assert {path: names for path, names in found.items() if names} == {}


def test_a_contract_reaches_every_function_that_borrows():
    reached = set().union(*map(mentioned_in, trees("contracts/of_torch/*.py").values()))
    borrowers, calls = [], {}
    for path, tree in trees("compat/*.py").items():
        for node in tree.body:
            if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
                calls.setdefault(node.name, set()).update(mentioned_in(node))
                is_by_name = path.removeprefix("compat/").startswith(CHECKED_BY_NAME)
                if borrowed_in(node, defined_in(tree) | PYTHONS_OWN) and not is_by_name:
                    borrowers.append(node.name)
    while more := set().union(*(calls.get(name, ()) for name in reached)) - reached:
        reached |= more
    assert "storage_users" in borrowers
    assert [name for name in borrowers if name not in reached] == []


class WithoutPrivateNames(types.ModuleType):
    def __getattribute__(self, name):
        caller = sys._getframe(1).f_globals["__name__"]
        if name[0] == "_" != name[1:2] and caller.partition(".")[0] in ("shoal", "pkgutil"):
            raise AttributeError(name)
        return super().__getattribute__(name)


def test_shoal_is_imported_without_any_private_name_and_says_which_it_needs():
    def work():
        patch = pytest.MonkeyPatch()
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] == "shoal":
                del sys.modules[name]
            elif name.startswith("torch") and "._" in name:
                patch.setitem(sys.modules, name, None)
            elif name.startswith("torch") and type(module) is types.ModuleType:
                module.__class__ = WithoutPrivateNames
        shoal = importlib.import_module("shoal")
        importlib.import_module("shoal.cli")
        patch.undo()
        del WithoutPrivateNames.__getattribute__
        with pytest.raises(shoal.ShoalError, match=r"needs `torch\..*_.*`shoal doctor`"):
            shoal.MirroredStrategy(["cpu:0", "cpu:1"]).prepare(torch.nn.BatchNorm1d(1))

    unless_failed(outcomes(1, work, env=lambda _: {"RANK": "", "WORLD_SIZE": ""}))


@pytest.mark.parametrize("variable", ["UNRELATED", "LOCAL_RANK", "SLURM_LOCALID"])
def test_importing_shoal_leaves_cuda_and_loading_alone_outside_a_job(variable):
    def work():
        for name in [name for name in os.environ if "RANK" in name or name == "WORLD_SIZE"]:
            del os.environ[name]
        os.environ[variable] = "1"
        for name in [name for name in sys.modules if name.partition(".")[0] == "shoal"]:
            del sys.modules[name]
        hooks = torch.cuda._queued_calls, torch.serialization._package_registry
        before = [*map(len, hooks)]
        importlib.import_module("shoal")
        return [len(each) - count for each, count in zip(hooks, before, strict=True)]

    assert unless_failed(outcomes(1, work)) == [[variable != "UNRELATED"] * 2]
