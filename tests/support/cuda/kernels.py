"""Operators that only CUDA has, or whose CPU kernel would not do, written with other operators."""

import warnings

import torch


def native_dropout(values, p, train):
    """The CPU's kernel would draw from the CPU's generator."""
    if train is False:
        return values.clone(), torch.ones_like(values, dtype=torch.bool)
    kept = torch.empty_like(values, dtype=torch.bool).bernoulli_(1 - p)
    return values * kept * (1 / (1 - p) if p < 1 else 0), kept


def efficient_zeros(size, **options):
    """Forward mode asks for these. The CPU's have no memory, from which to copy a result."""
    return torch.zeros(size, **options)


_libraries = []


def register():
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    with warnings.catch_warnings(action="ignore"):  # That it replaces the CPU's kernel.
        library.impl("native_dropout", native_dropout, "CUDA")
        library.impl("_efficientzerotensor", efficient_zeros, "CUDA")
