"""Tensors for collectives, and what combining them must give."""

import torch

FLOATING = [torch.float32, torch.float64, torch.float16, torch.bfloat16]


INTEGRAL = [torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.bool]


COMPLEX = [torch.complex64, torch.complex128]


VALID = [
    *[(dtype, op) for dtype in FLOATING for op in ("sum", "mean", "min", "max")],
    *[(dtype, op) for dtype in INTEGRAL for op in ("sum", "min", "max")],
    *[(dtype, op) for dtype in COMPLEX for op in ("sum", "mean")],
]


def sample(rank, dtype, shape):
    """Small whole numbers, so that every order of adding gives the same."""
    generator = torch.Generator().manual_seed(rank)
    real, imaginary = torch.randint(
        0 if dtype in INTEGRAL[-2:] else -9, 9, (2, *shape), generator=generator
    )
    return (
        real + 1j * imaginary if dtype.is_complex else real % 2 if dtype == torch.bool else real
    ).to(dtype)


def combined(size, dtype, shape, op):
    wide = torch.complex128 if dtype.is_complex else torch.float64
    stack = torch.stack([sample(rank, dtype, shape).to(wide) for rank in range(size)])
    reduce = {"sum": torch.sum, "mean": torch.mean, "min": torch.amin, "max": torch.amax}[op]
    return reduce(stack, 0).to(dtype)
