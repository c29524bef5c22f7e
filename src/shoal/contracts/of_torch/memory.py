"""Tensors' memory, and what torch keeps for each thread."""

import os
from unittest import mock

import torch

from shoal import compat
from shoal.contracts.samples import new_leaf, ones


def tensors_say_whose_memory_they_use() -> None:
    tensor = ones()
    assert compat.storage_users(tensor) == 1
    view, alias = tensor[1:], tensor.data
    assert compat.storage_users(tensor) == 3
    assert compat.base_of(view) is tensor
    assert compat.shares_memory(alias, view)
    assert not compat.storage.is_borrowed(tensor.untyped_storage())
    assert compat.storage.is_borrowed(torch.from_numpy(ones().numpy()).untyped_storage())


def memory_can_be_replaced_and_its_moves_seen() -> None:
    compat.become(tensor := new_leaf().detach().to("meta"), ones() * 3)
    compat.copy_each([twin := ones()], [tensor])
    assert compat.flatten_all([tensor, twin]).tolist() == [3] * 4
    assert not compat.is_zero_tensor(tensor)
    if hasattr(os, "fork"):
        moves = compat.storage.watch_moves()
        tensor.share_memory_()
        assert moves.count == 1


def a_thread_shows_its_modes_and_its_seed() -> None:
    with torch.device("meta"), torch.autocast("cpu", torch.bfloat16):
        modes = compat.threads.thread_modes()[2:]
    assert modes == ([("cpu", torch.bfloat16)], torch.device("meta"))
    generator = torch.manual_seed(0)
    assert compat.has_manual_seed()
    assert compat.tracing.is_default_generator(generator)
    assert not compat.tracing.is_default_generator(torch.Generator())


def a_call_can_wait_for_cuda_to_start() -> None:
    compat.when_cuda_starts(call := mock.Mock())
    assert call in [queued for queued, _ in torch.cuda._queued_calls]
    assert not call.called
