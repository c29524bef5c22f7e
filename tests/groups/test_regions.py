"""Creating memory, and opening another process's."""

import os
from contextlib import ExitStack, suppress

import pytest
import torch

import shoal
from shoal.groups.regions import create_memory, open_memory
from tests.support.harness import outcomes


@pytest.mark.parametrize("call", ["open", "readlink"])
def test_a_descriptor_that_is_reused_at_any_moment_never_gives_another_file(call, monkeypatch):
    with ExitStack() as stack:
        (wanted, address), (other, _) = create_memory(8192), create_memory(4096)
        for descriptor in (wanted, other):
            stack.callback(os.close, descriptor)
        original = getattr(os, call)

        def reuse_afterwards(*args):
            result = original(*args)
            os.dup2(other, wanted)
            return result

        with monkeypatch.context() as patch, suppress(OSError):
            patch.setattr(os, call, reuse_afterwards)
            stack.callback(os.close, opened := open_memory(address))
            assert os.fstat(opened).st_size == 8192
        with pytest.raises(OSError, match="same /proc"):
            open_memory(address)


def test_memory_is_shared_under_a_python_that_lacks_memfd_create():
    def work():
        vars(os).pop("memfd_create", None)
        descriptor, _ = create_memory(1)
        assert not os.get_inheritable(descriptor)
        strategy = shoal.auto_strategy(transport="shm")
        return strategy.all_reduce(torch.ones(())).item()

    assert outcomes(2, work) == [2, 2]
