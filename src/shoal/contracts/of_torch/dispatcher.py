"""The dispatcher and the compiler."""

import importlib
import inspect
from functools import partial
from operator import attrgetter
from typing import Any
from unittest import SkipTest

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from shoal import compat
from shoal.compat import fused_loss
from shoal.contracts.samples import new_leaf, ones

_aten = torch.ops.aten


def operators_describe_themselves() -> None:
    schema = compat.dispatch.schema_of(_aten.add_.Tensor)
    assert (schema.name, schema.written, schema.is_pointwise) == ("aten.add_", ("self",), True)
    assert compat.dispatch.schema_of(_aten.linear.default).decomposition
    assert compat.tracing.arguments_of(_aten.add_.Tensor)[0][:2] == ("self", True)

    def body(x: Tensor) -> Tensor:
        return x + 1

    torch.library.custom_op("shoal_contract::body", body, mutates_args=())
    found = compat.tracing.body_of(torch.ops.shoal_contract.body.default, ones())
    assert found is not None
    assert body in inspect.getclosurevars(found).nonlocals.values()


def a_wrapper_hands_over_real_memory() -> None:
    class Wrapper(Tensor):
        __torch_function__ = compat.dispatch.NO_TORCH_FUNCTION

        @classmethod
        def __torch_dispatch__(cls, op: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
            return compat.dispatch.call_as_usual(op, [ones() * 3], {})

    wrapper = compat.dispatch.make_wrapper(Wrapper, [2], None, None, torch.float, ones().device)
    assert wrapper.neg().tolist() == [-3, -3]
    assert compat.dispatch.data_of(new_leaf()).requires_grad is False
    compat.dispatch.before_taking_memory(Wrapper, lambda _: ones() * 5)
    assert nn.Parameter(wrapper).tolist() == [5, 5]
    (plain := ones()).data = wrapper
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
    tensor = ones()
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

    torch.vmap(partial(note, None))(ones(5, 2))
    (result := (leaf := new_leaf()) * 1).register_hook(partial(note, None))
    torch.autograd.grad(result, leaf, ones(3, 2), is_grads_batched=True)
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
        assert torch.compile(fn, backend="eager")(ones()).tolist() == [1, 1], keep_out.__name__
    assert compat.tracing.is_compiled(torch.compile(ones, backend="eager"))
    assert not compat.tracing.is_compiled(torch.compiler.disable(ones))
    torch._dynamo.mark_static_address(marked := ones())
    assert not compat.tracing.attributes_of(marked)
    compiled: Any = torch.compile(layer := nn.Linear(1, 1), backend="eager")
    assert compat.uncompiled_module(compiled) is layer
    assert [*map(compat.plain_key, compiled.state_dict())] == ["weight", "bias"]


def the_fused_loss_has_its_operators() -> None:
    if not hasattr(nn.functional, "linear_cross_entropy"):
        raise SkipTest("this torch has no fused loss")
    importlib.import_module("torch.nn.modules.linear_cross_entropy")
    for name in fused_loss.REDUCED, fused_loss.UNREDUCED:
        schema = compat.dispatch.schema_of(attrgetter(name)(torch.ops).default)
        assert {"input", "linear_weight", "target", "weight", "ignore_index"} <= {*schema.arguments}
