"""Samples that travel as columns arrive just as they were."""

import random

import pytest
import torch

from shoal.whole.loading.packing import CannotTravel, Packer

DTYPES = "float32 bfloat16 int64 uint16 bool complex128 float8_e4m3fn"


def maker(dice, depth):
    """A function that makes samples of one random outline. A few stray from it."""
    kind = dice.choice(["tensor", "tensor", "other", *["tuple", "dict", "list"] * depth])
    inner = [maker(dice, depth - 1) for _ in range(dice.randrange(4) if depth else 0)]
    dtype = getattr(torch, dice.choice(DTYPES.split()))

    def make():
        if dice.random() < 0.03:
            return maker(dice, depth)()
        if kind == "tensor":
            shape = [dice.randrange(4) for _ in range(dice.randrange(3))]
            return (torch.rand(shape) * 9).to(dtype).t().conj()
        if kind == "other":
            return dice.choice([1, True, 1.0, None, "a", b"a", {1: 0}, {True: 0}])
        items = [each() for each in inner]
        if kind == "dict":
            return dict(zip("abc" if dice.random() < 0.95 else "cba", items, strict=False))
        return tuple(items) if kind == "tuple" else items

    return make


def described(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.tolist()
    if isinstance(value, (dict, list, tuple)):
        return type(value), [*map(described, value.items() if type(value) is dict else value)]
    return type(value), value


def test_random_samples_keep_their_types_shapes_and_values():
    torch.manual_seed(0)
    dice, packer = random.Random(0), Packer()
    for _ in range(300):
        make = maker(dice, 2)
        samples = [make() for _ in range(dice.randrange(5))]
        assert described(packer.unpack(*packer.pack(samples))) == described(samples)


def test_like_samples_travel_as_one_tensor_a_column_and_share_no_memory():
    samples, packer = [{"x": torch.rand(n, 3), "y": torch.tensor(n)} for n in range(50)], Packer()
    outline, data = packer.pack(samples)
    assert outline.count('"tensor"') == 2
    for sample in packer.unpack(outline, data):
        assert all(each.untyped_storage().nbytes() == each.nbytes for each in sample.values())


def test_a_column_that_requires_a_gradient_is_refused():
    with pytest.raises(CannotTravel, match="requires a gradient"):
        Packer().pack([(torch.ones(1),), (torch.ones(1, requires_grad=True),)])
