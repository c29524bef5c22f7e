"""Modules, optimizers, loaders and files."""

import copy
import logging
import os
import pkgutil
from unittest import mock

import torch
from torch import nn
from torch.utils.data import DataLoader

from shoal import compat
from shoal.contracts.samples import new_leaf, ones


def hooks_can_be_listed_and_kept_from_copies() -> None:
    model, hook = nn.Linear(1, 1), mock.Mock(return_value=None)
    handles = compat.hooks.hook_forward(model, hook, hook)
    compat.hooks.after_loading(model, hook)
    compat.hooks.attach(model, "thing")
    assert compat.hooks.forward_hook_ids(model) == [handle.id for handle in handles]
    assert [*map(len, compat.tracing.call_hooks(model))] == [1, 1, 0, 0]
    for each in (model, twin := copy.deepcopy(model)):
        each(ones(1))
        each.load_state_dict(each.state_dict())
    assert hook.call_count == 3
    assert [compat.hooks.attached(each, str) for each in (model, twin)] == ["thing", None]
    model.register_backward_hook(hook)
    assert compat.tracing.has_old_backward_hook(model)


def modules_show_and_load_their_members() -> None:
    model = nn.Sequential(norm := nn.BatchNorm1d(2))
    norm.register_buffer("cache", ones(), persistent=False)
    assert "cache" in compat.tracing.buffers(norm).keys() - dict(
        compat.hooks.persistent_buffers(norm)
    )
    assert [len([*slots]) for slots in compat.tracing.buffer_slots(model)] == [4]
    assert [*map(list, compat.tracing.members(model))] == [[], ["0"]]
    compat.load_by_key(model, {k: value + 2 for k, value in model.state_dict().items()}.__getitem__)
    assert norm.weight.tolist() == [3, 3]


def batch_norm_trains_as_its_stand_in_does() -> None:
    ours, theirs = (nn.BatchNorm1d(2, momentum=None) for _ in range(2))
    assert isinstance(ours, compat.BatchNorm)
    assert compat.batch_norm.has_stock_forward(ours)
    for rows in torch.randn(2, 4, 2, device="cpu"):
        result = compat.batch_norm.train_with(nn.functional.batch_norm, ours, rows)
        torch.testing.assert_close((result, ours.state_dict()), (theirs(rows), theirs.state_dict()))


def a_step_can_be_hooked_and_scheduled() -> None:
    optimizer, order = torch.optim.SGD([new_leaf()], fused=True), list[str]()
    optimizer.register_step_post_hook(lambda *_: order.append("the user's"))
    first, _ = compat.hooks.hook_step(optimizer, lambda *_: None, lambda *_: order.append("ours"))
    assert compat.hooks.takes_step_hooks(optimizer)
    assert compat.hooks.is_last_before_step(optimizer, first)
    schedulers = torch.optim.lr_scheduler
    chain = schedulers.ChainedScheduler([schedulers.StepLR(optimizer, 1)])
    assert compat.hooks.scheduler_classes(chain) == "ChainedScheduler(StepLR)"
    optimizer.step()
    assert order == ["ours", "the user's"]
    known = set(vars(optimizer))  # Torch has by now set the flags that these two set.
    compat.hooks.mark_stepped(optimizer)
    compat.hooks.unscale_before_step(optimizer)
    assert set(vars(optimizer)) == known


def fused_kernels_match_the_optimizers() -> None:
    for kind in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW):
        ours, theirs = ones(), new_leaf()
        theirs.grad = grad = torch.randn(2, device="cpu")
        (optimizer := kind([theirs], lr=0.1, weight_decay=0.5)).step()
        if kind is torch.optim.SGD:
            compat.optim.fused_sgd([ours], [grad], [], optimizer.param_groups[0])
        else:
            state = [[ones() * 0], [ones() * 0], [ones(1).sum()]]
            compat.optim.fused_adam([ours], [grad], state, optimizer.param_groups[0])
        torch.testing.assert_close(ours, theirs.detach())


def a_loader_counts_its_batches() -> None:
    next(batches := iter(DataLoader[int]([1, 2, 3])))  # type: ignore[arg-type]
    assert isinstance(batches, compat.loading.LoaderIterator)
    assert compat.loading.batches_taken(batches) == 1


def writers_of_files_can_be_found() -> None:
    for name in (compat.files.TORCH_WRITER, *compat.files.SAVERS.split()):
        assert callable(pkgutil.resolve_name(name))
    handler, opener = logging.FileHandler(os.devnull, delay=True), mock.Mock()
    compat.files.rebind_log_files(opener)
    handler.emit(logging.makeLogRecord({}))
    compat.files.rebind_log_files(open)
    assert opener.called
