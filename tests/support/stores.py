"""Stand-ins for an object store, and what must hold on them as on a real one."""

import os
import secrets
from pathlib import Path

import fsspec
import pytest
import torch
from fsspec.implementations.local import LocalFileSystem
from torch import nn, optim
from torch.testing import assert_close

import shoal
from tests.support.harness import case
from tests.support.resumable import counting
from tests.support.sharded_resumable import Run, one_process


class SharedStore(LocalFileSystem):
    """`shared:///path`: unlike fsspec's memory store, one that several processes can see."""

    protocol = "shared"

    @classmethod
    def register(cls):
        fsspec.register_implementation("shared", cls, clobber=True)

    @classmethod
    def _strip_protocol(cls, path):
        return str(path).removeprefix("shared://").rstrip("/")

    def pipe_file(self, path, value, **options):
        (whole := Path(path).with_name(f".upload-{secrets.token_hex(4)}")).write_bytes(value)
        whole.replace(path)


def refuse_renames(patch):
    """As on a bucket that is mounted."""

    def refuse(*_, **__):
        raise PermissionError(1, "Operation not permitted")

    for name in ("rename", "replace", "chmod", "fchmod"):
        patch.setattr(os, name, refuse)


def opened(url):
    return fsspec.url_to_fs(str(url), use_listings_cache=False)


def stored(url):
    """The names in the folder that hold any file, but for the lock's."""
    fs, root = opened(url)
    names = {key.removeprefix(f"{root}/").partition("/")[0] for key in fs.find(root)}
    return sorted(names - {".lock", ".keep"})


def named(*steps):
    return [f"step-{step:09d}" for step in steps]


def check_keeping_and_saving_again(strategy, url):
    for background in (False, True):
        folder = f"{url}/run[{background}]"  # No pattern.
        checkpointer, save, restore = counting(strategy, folder, keep=2, background=background)
        assert restore() == (0, 0)
        for step in (1, 2, 3):
            save(step)
        save(3, 99)
        checkpointer.wait()
        assert stored(folder) == named(2, 3)
        assert counting(strategy, folder)[2]() == (3, 99)
        with pytest.raises(shoal.CheckpointError, match="already holds step 3"):
            counting(strategy, folder, [1])
        with pytest.raises(ValueError, match="is one checkpoint"):
            counting(strategy, f"{folder}/step-000000003")
    with pytest.raises(shoal.CheckpointError, match=r"start afresh, though it found .*\]/step-0+3"):
        counting(strategy, url)[2]()


def check_damage(strategy, url, caplog):
    fs, root = opened(url)
    counting(strategy, url, [1, 3])
    fs.pipe_file(f"{root}/step-000000003/model.safetensors", b"cut short")
    _, save, restore = counting(strategy, url)
    assert restore() == (1, 1)
    assert f"{url}/step-000000003 is damaged: model.safetensors has 9 bytes" in caplog.text
    save(2)
    aside, *whole = stored(url)
    assert whole == named(1, 2)
    assert fs.cat_file(f"{root}/{aside}/model.safetensors") == b"cut short"
    for name in whole:
        fs.rm_file(f"{root}/{name}/shoal-state.safetensors")
    with pytest.raises(shoal.CheckpointError, match=r"whole:\n.*shoal-state.safetensors is miss"):
        restore()


def check_the_best_model(strategy, url):
    def job(stop, improves):
        model = nn.ParameterList([torch.zeros(1)])
        sgd = optim.SGD(model.parameters())
        last = shoal.Checkpointer(strategy, f"{url}/last", every=5, model=model, sgd=sgd)
        best = shoal.Checkpointer(strategy, f"{url}/best", keep=1, model=model)
        for step in range(last.restore() + 1, stop + 1):
            last.save(step)
            if step in improves:
                best.save(step)
        return [name[:25] for name in stored(f"{url}/best")]

    assert job(4, {3}) == named(3)
    assert job(8, {2, 8}) == [*named(8), "superseded-step-000000003"]
    assert job(9, {6}) == [*named(6), "superseded-step-000000003"]


def check_a_sharded_job(strategy, url):
    """Every replica calls this."""
    for background in (False, True):
        with case(f"background={background}"):
            folder = f"{url}/{background}"
            Run(strategy, folder, keep=1, background=background).train(2).checkpointer.wait()
            resumed = Run(strategy, folder, seed=1, every=9).restore()
            assert resumed.step == 2
            assert stored(folder) == named(2)
            strategy.barrier()
            weights = resumed.train(3).weights()
            if strategy.is_chief:
                assert_close(weights, one_process(3), rtol=0, atol=1e-12)
