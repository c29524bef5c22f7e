"""Autograd: its engine, its nodes and its hooks."""

from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from shoal import compat
from shoal.contracts.samples import new_leaf, ones


def backwards_are_numbered_and_call_back_at_their_end() -> None:
    assert not compat.has_run_backward()  # So this contract comes before the others that run one.
    assert compat.has_run_backward()
    seen: list[Any] = []

    def hook(grad: Tensor) -> None:
        seen.append((compat.backward_id() != compat.NO_BACKWARD, compat.in_autograd_grad()))
        compat.at_end_of_backward(lambda: seen.append("end"))

    (doubled := (leaf := new_leaf()) * 2).register_hook(hook)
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

    leaf, number = new_leaf(), compat.tracing.next_node_number()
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
    with compat.unnoticed(tensor := ones()):
        tensor.add_(1)
    assert compat.version(tensor) == 0
    compat.mark_changed([tensor.add_(1)])
    assert compat.version(tensor) == 2


def gradient_hooks_can_be_read_and_copied() -> None:
    source, target = new_leaf() * 2, new_leaf()
    assert not compat.tracing.is_gradient_watched(source)
    source.register_hook(torch.neg)
    assert compat.tracing.is_gradient_watched(source)
    compat.hooks.copy_gradient_hooks(source, target)
    assert [*compat.tracing.gradient_hooks(target)[0].values()] == [torch.neg]


def a_loss_shows_its_denominators() -> None:
    scores, kinds = new_leaf(4, 3) * 1, compat.losses.MeanKind
    labels = torch.tensor([0, 1, 2, -100], device="cpu")
    loss = nn.functional.cross_entropy(scores, labels) / 2 + scores[labels > 0].mean()
    loss = loss + scores.sum() / ones(5).sum() + nn.functional.mse_loss(scores, ones(4, 3))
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
    leaf, before = new_leaf(), mock.Mock(return_value=())
    compat.losses.around_backwards(before)
    compat.losses.mark_clipped_gradients()
    (loss := leaf.sum()).backward()
    assert before.call_args.args[0][0] is loss
    nn.utils.get_total_norm([leaf.grad])  # type: ignore[list-item]
    assert not compat.losses.was_clipped(leaf.grad)
    nn.utils.clip_grad_norm_(leaf, 1)
    assert compat.losses.was_clipped(leaf.grad)
