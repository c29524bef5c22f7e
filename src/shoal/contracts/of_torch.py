"""Torch's contracts. Between them they run each function of `compat/*.py` that borrows."""

import copy
import inspect
import logging
import os
import pkgutil
import sys
from datetime import timedelta
from functools import partial
from typing import Any
from unittest import SkipTest, mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils.data import DataLoader

import shoal
from shoal import compat
from shoal.cluster.addresses import LOOPBACK
from shoal.compat.borrowing import Missing
from shoal.contracts import names
from shoal.strategies.sharded import OLDEST_TORCH

_aten = torch.ops.aten


def _ones(*shape: int) -> Tensor:
    return torch.ones(shape or (2,), device="cpu")


def _leaf(*shape: int) -> Tensor:
    return _ones(*shape).requires_grad_()


def borrowed_names_exist() -> None:
    modules = [module for name, module in sys.modules.items() if name.startswith("shoal.compat.")]
    for value in [value for module in modules for value in vars(module).values()]:
        for each in value if type(value) is tuple else [value]:
            if isinstance(each, Missing):
                each.refuse()


# ---- Autograd ----


def backwards_are_numbered_and_call_back_at_their_end() -> None:
    assert not compat.has_run_backward()  # So this contract comes before the others that run one.
    assert compat.has_run_backward()
    seen: list[Any] = []

    def hook(grad: Tensor) -> None:
        seen.append((compat.backward_id() != compat.NO_BACKWARD, compat.in_autograd_grad()))
        compat.at_end_of_backward(lambda: seen.append("end"))

    (doubled := (leaf := _leaf()) * 2).register_hook(hook)
    doubled.sum().backward(retain_graph=True)
    torch.autograd.grad(doubled.sum(), leaf)
    assert seen == [(True, False), "end", (True, True), "end"]
    assert compat.backward_id() == compat.NO_BACKWARD


def nodes_say_what_made_them() -> None:
    seen: list[Any] = []

    class Copy(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, x: Tensor) -> Tensor:
            seen.append(compat.tracing.is_in_autograd_function())
            return x.clone()

        @staticmethod
        def backward(context: Any, *grads: Tensor) -> Any:
            seen.append(compat.running_node() is context)
            return grads

    leaf, number = _leaf(), compat.tracing.next_node_number()
    leaf.register_post_accumulate_grad_hook(
        lambda _: seen.append(compat.dispatch.accumulating_leaf() is leaf)
    )
    result: Any = compat.applying(Copy)(leaf)
    assert compat.tracing.node_number(result.grad_fn) == number
    assert compat.tracing.custom_function_of(result.grad_fn) is Copy
    result.sum().backward()
    assert seen == [True] * 3
    assert not compat.tracing.is_in_autograd_function()


def changes_are_counted_unless_hidden() -> None:
    with compat.unnoticed(tensor := _ones()):
        tensor.add_(1)
    assert compat.version(tensor) == 0
    compat.mark_changed([tensor.add_(1)])
    assert compat.version(tensor) == 2


def gradient_hooks_can_be_read_and_copied() -> None:
    source, target = _leaf() * 2, _leaf()
    assert not compat.tracing.is_gradient_watched(source)
    source.register_hook(torch.neg)
    assert compat.tracing.is_gradient_watched(source)
    compat.hooks.copy_gradient_hooks(source, target)
    assert [*compat.tracing.gradient_hooks(target)[0].values()] == [torch.neg]


def a_loss_shows_its_denominators() -> None:
    scores, kinds = _leaf(4, 3) * 1, compat.losses.MeanKind
    labels = torch.tensor([0, 1, 2, -100], device="cpu")
    loss = nn.functional.cross_entropy(scores, labels) / 2 + scores[labels > 0].mean()
    loss = loss + scores.sum() / _ones(5).sum() + nn.functional.mse_loss(scores, _ones(4, 3))
    means = compat.losses.means_in([loss.grad_fn])
    assert [(mean.kind, int(mean.denominator)) for mean in means] == [
        *((kinds.LABELS, 3), (kinds.SELECTION, 6), (kinds.QUOTIENT, 5), (kinds.ELEMENTS, 12))
    ]
    assert (means[0].scale(), means[0].has_options) == (2, False)
    assert compat.losses.cuts_rows(scores[0].grad_fn, False)
    assert not compat.losses.cuts_rows(scores[:, :1].grad_fn, False)
    unpack = mock.Mock()
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, unpack):
        loss = nn.functional.cross_entropy(scores, labels)
    assert not compat.losses.means_in([loss.grad_fn])
    assert not unpack.called


def backwards_and_clipping_can_be_heard() -> None:
    leaf, before = _leaf(), mock.Mock(return_value=())
    compat.losses.around_backwards(before)
    compat.losses.mark_clipped_gradients()
    (loss := leaf.sum()).backward()
    assert before.call_args.args[0][0] is loss
    nn.utils.get_total_norm([leaf.grad])  # type: ignore[list-item]
    assert not compat.losses.was_clipped(leaf.grad)
    nn.utils.clip_grad_norm_(leaf, 1)
    assert compat.losses.was_clipped(leaf.grad)


# ---- Memory and threads ----


def tensors_say_whose_memory_they_use() -> None:
    tensor = _ones()
    assert compat.storage_users(tensor) == 1
    view, alias = tensor[1:], tensor.data
    assert compat.storage_users(tensor) == 3
    assert compat.base_of(view) is tensor
    assert compat.shares_memory(alias, view)
    assert not compat.storage.is_borrowed(tensor.untyped_storage())
    assert compat.storage.is_borrowed(torch.from_numpy(_ones().numpy()).untyped_storage())


def memory_can_be_replaced_and_its_moves_seen() -> None:
    compat.become(tensor := _leaf().detach().to("meta"), _ones() * 3)
    compat.copy_each([twin := _ones()], [tensor])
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


# ---- The dispatcher and the compiler ----


def operators_describe_themselves() -> None:
    schema = compat.dispatch.schema_of(_aten.add_.Tensor)
    assert (schema.name, schema.written, schema.is_pointwise) == ("aten.add_", ("self",), True)
    assert compat.dispatch.schema_of(_aten.linear.default).decomposition
    assert compat.tracing.arguments_of(_aten.add_.Tensor)[0][:2] == ("self", True)

    def body(x: Tensor) -> Tensor:
        return x + 1

    torch.library.custom_op("shoal_contract::body", body, mutates_args=())
    found = compat.tracing.body_of(torch.ops.shoal_contract.body.default, _ones())
    assert found is not None
    assert body in inspect.getclosurevars(found).nonlocals.values()


def a_wrapper_hands_over_real_memory() -> None:
    class Wrapper(Tensor):
        __torch_function__ = compat.dispatch.NO_TORCH_FUNCTION

        @classmethod
        def __torch_dispatch__(cls, op: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
            return compat.dispatch.call_as_usual(op, [_ones() * 3], {})

    wrapper = compat.dispatch.make_wrapper(Wrapper, [2], None, None, torch.float, _ones().device)
    assert wrapper.neg().tolist() == [-3, -3]
    assert compat.dispatch.data_of(_leaf()).requires_grad is False
    compat.dispatch.before_taking_memory(Wrapper, lambda _: _ones() * 5)
    assert nn.Parameter(wrapper).tolist() == [5, 5]
    (plain := _ones()).data = wrapper
    assert plain.tolist() == [5, 5]


def operators_can_be_diverted_and_watched() -> None:
    class Watcher(compat.tracing.OnlookingMode):
        def __torch_dispatch__(
            self, op: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            seen.append(op)
            return op(*args, **(kwargs or {}))

    seen: list[Any] = []
    diversion = compat.dispatch.Diversion(
        [_aten.uniform_.default], [_aten.rand_like.default], lambda op, x, *_, **__: x.fill_(7)
    )
    tensor = _ones()
    with Watcher():
        with compat.tracing.unobserved():
            tensor.neg()
        assert not compat.batch_norm.is_observed()
        tensor.abs()
        with diversion.entered():
            drawn = torch.rand_like(tensor)
    assert seen == [_aten.abs.default]
    assert drawn.tolist() == [7, 7] != tensor.uniform_().tolist()


def transforms_can_be_noticed_and_left() -> None:
    shapes = []

    @compat.dispatch.outside_vmap
    def note(owner: None, grad: Tensor) -> Tensor:
        shapes.append(grad.shape)
        return grad

    torch.vmap(partial(note, None))(_ones(5, 2))
    (result := (leaf := _leaf()) * 1).register_hook(partial(note, None))
    torch.autograd.grad(result, leaf, _ones(3, 2), is_grads_batched=True)
    assert shapes == [(2, 5), (2, 3)]
    assert not compat.tracing.is_being_transformed()
    with forward_ad.dual_level():
        assert compat.tracing.is_being_transformed()
        assert compat.batch_norm.is_in_forward_mode()


def the_compiler_can_be_kept_out() -> None:
    is_compiling = torch.compiler.is_compiling
    for keep_out in (compat.uncompiled, compat.eager, compat.tracing.outside_compiler):
        kept_out: Any = keep_out(lambda *args: args[-1] + is_compiling())
        is_called_by_traced_code = keep_out is not compat.uncompiled
        fn = (lambda x, inner=kept_out: inner(x * 1)) if is_called_by_traced_code else kept_out
        assert torch.compile(fn, backend="eager")(_ones()).tolist() == [1, 1], keep_out.__name__
    assert compat.tracing.is_compiled(torch.compile(_ones, backend="eager"))
    assert not compat.tracing.is_compiled(torch.compiler.disable(_ones))
    compiled: Any = torch.compile(layer := nn.Linear(1, 1), backend="eager")
    assert compat.uncompiled_module(compiled) is layer
    assert [*map(compat.plain_key, compiled.state_dict())] == ["weight", "bias"]


# ---- Modules, optimizers, loaders and files ----


def hooks_can_be_listed_and_kept_from_copies() -> None:
    model, hook = nn.Linear(1, 1), mock.Mock(return_value=None)
    handles = compat.hooks.hook_forward(model, hook, hook)
    compat.hooks.after_loading(model, hook)
    compat.hooks.attach(model, "thing")
    assert compat.hooks.forward_hook_ids(model) == [handle.id for handle in handles]
    assert [*map(len, compat.tracing.call_hooks(model))] == [1, 1, 0, 0]
    for each in (model, twin := copy.deepcopy(model)):
        each(_ones(1))
        each.load_state_dict(each.state_dict())
    assert hook.call_count == 3
    assert [compat.hooks.attached(each, str) for each in (model, twin)] == ["thing", None]
    model.register_backward_hook(hook)
    assert compat.tracing.has_old_backward_hook(model)


def modules_show_and_load_their_members() -> None:
    model = nn.Sequential(norm := nn.BatchNorm1d(2))
    norm.register_buffer("cache", _ones(), persistent=False)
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
    optimizer, order = torch.optim.SGD([_leaf()], fused=True), list[str]()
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
        ours, theirs = _ones(), _leaf()
        theirs.grad = grad = torch.randn(2, device="cpu")
        (optimizer := kind([theirs], lr=0.1, weight_decay=0.5)).step()
        if kind is torch.optim.SGD:
            compat.optim.fused_sgd([ours], [grad], [], optimizer.param_groups[0])
        else:
            state = [[_ones() * 0], [_ones() * 0], [_ones(1).sum()]]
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


# ---- torch.distributed ----


def cpp_can_hold_a_work_of_pythons() -> None:
    wait = mock.Mock(return_value=True)
    kind = type("Work", (dist.Work,), {"wait": wait})
    compat.c10d.keep_alive_in_ddp(kind)
    with compat.c10d.profiler_span("wait", [tensor := _ones()]):
        compat.c10d.native_owner(kind()).wait()
    assert not compat.c10d.register_in_flight(kind(), [tensor])
    compat.c10d.wait_tensor(tensor)
    assert wait.call_count == 1


def groups_have_their_private_names() -> None:
    used = names.borrowed_by("compat/c10d.py") | names.borrowed_by("compat/distributed.py")
    gloo: Any = dist.ProcessGroupGloo
    used -= {*dir(gloo), *dir(gloo._Options)}  # The stubs leave some out.
    names.require_in_source(used, "torch/_C/_distributed_c10d.pyi", "torch/distributed/**/*.py")


def flat_collectives_fill_their_first_argument() -> None:
    group, limit = dist.ProcessGroup(store := dist.HashStore(), 0, 1), timedelta(seconds=60)
    compat.distributed.attach_backends([group], store, LOOPBACK, limit, None)
    compat.distributed.all_gather_flat(group, whole := _ones(), _ones() * 2).wait()
    compat.distributed.reduce_scatter_flat(group, part := _ones(), whole, dist.ReduceOp.SUM).wait()
    assert part.tolist() == [2, 2]


def fsdp_trains_as_one_process_does() -> None:
    if torch.__version__ < OLDEST_TORCH or not hasattr(os, "fork"):
        raise SkipTest(f"sharding needs torch {OLDEST_TORCH}, and a system that can start a job")
    used = names.borrowed_by("compat/fsdp.py") | names.borrowed_by("compat/sharding.py")
    elsewhere = "torch/autograd/*.py", "torch/nn/modules/*.py", "torch/_C/*.pyi"
    names.require_in_source(used, "torch/distributed/**/*.py", *elsewhere)
    torch.testing.assert_close(shoal.launch(partial(_trained, True), 2)[0], _trained(False))


class _Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        assert not compat.sharding.is_shard(tensor), "a custom function was given a shard"
        return tensor * 2

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad * 2


def _trained(is_sharded: bool) -> Any:
    torch.manual_seed(0)
    model: nn.Module = nn.Sequential(first := nn.Linear(2, 3), nn.Linear(3, 1))
    if is_sharded:  # Shared memory would do without FSDP's all-gather.
        strategy = shoal.MultiWorkerMirroredStrategy(["cpu"], transport="gloo")
        strategy.distribute(model, shard=nn.Linear)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for rows in torch.randn(2, 4, 2, device="cpu"):
        (model(rows).mean() + _Doubled.apply(first.weight).square().sum()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    return strategy.full_state_dict(model) if is_sharded else model.state_dict()
