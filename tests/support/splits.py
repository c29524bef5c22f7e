"""Running a function on split tensors in threads, and comparing it with plain PyTorch."""

from collections import Counter
from itertools import pairwise

import torch
from torch.utils._pytree import tree_leaves

from shoal.whole.split.communicator import Communicator
from shoal.whole.split.tensor import SplitTensor
from tests.support.groups import run_on_group


def on_threads(n, fn):
    """What `fn(communicator)` returns on each of `n` replicas. Raises what went wrong first."""

    return run_on_group("threads", n, lambda group: fn(Communicator(group)))


def random_sizes(rng, length, n):
    """Uneven shares, of which some are often empty."""
    cuts = sorted(rng.randint(0, length) for _ in range(n - 1))
    return tuple(stop - start for start, stop in pairwise([0, *cuts, length]))


def split(whole, communicator, sizes, axis=0):
    own = communicator.own(whole.detach(), axis, sizes).clone()
    return SplitTensor(own, axis, sizes, communicator)


def is_dense(value):
    return torch.is_tensor(value) and value.layout is torch.strided


def plain(value):
    if isinstance(value, SplitTensor):
        return value.gather_whole("the test")
    return value.detach() if isinstance(value, torch.Tensor) else value


def _weighted_sum(tensors):
    """A number that depends on every element in its own way."""
    total = 0
    for each in tensors:
        weights = torch.arange(1, each.numel() + 1).sin().view(each.shape).to(each.dtype)
        total = total + (each * weights + each * each.conj() / 8).sum().real
    return total


def with_gradients(fn, inputs, order):
    """The results of `fn(*inputs)`, and then their gradients up to that order."""
    leaves = [each for each in inputs if each.requires_grad]
    found = latest = tree_leaves(fn(*inputs))
    for remaining in reversed(range(order)):
        latest = [each for each in latest if torch.is_tensor(each) and each.requires_grad]
        if latest:
            options = {"create_graph": remaining > 0, "materialize_grads": True}
            latest = torch.autograd.grad(_weighted_sum(latest), leaves, **options)
            found = [*found, *latest]
    return found


def expectation(fn, inputs, order):
    copies = [each.detach().clone().requires_grad_(each.requires_grad) for each in inputs]
    return [*map(plain, with_gradients(fn, copies, order) + copies)]


def check(fn, inputs, divisions, order=2, expected=None, **tolerances):
    """Compare results, gradients and the inputs afterwards. Returns what was gathered.

    A division is an axis and its sizes, or None for a plain input.
    """
    expected = expected or expectation(fn, inputs, order)

    def replica(communicator):
        copies = [
            (split(each, communicator, *how[::-1]) if how else each.detach().clone())
            for each, how in zip(inputs, divisions, strict=True)
        ]
        for copy, each in zip(copies, inputs, strict=True):
            copy.requires_grad_(each.requires_grad)
        found = with_gradients(fn, copies, order) + copies
        gathered = Counter(communicator.gathered)
        forms = [(type(each), each.stride()) for each in found if is_dense(each)]
        return [*map(plain, found)], forms, gathered

    (found, forms, gathered), *others = on_threads(len(next(filter(None, divisions))[1]), replica)
    torch.testing.assert_close(found, expected, equal_nan=True, **tolerances)
    for theirs, their_forms, _ in others:
        torch.testing.assert_close(theirs, found, equal_nan=True, rtol=0, atol=0)
        assert their_forms == forms
    return +gathered
