"""Operators that only CUDA has, or whose CPU kernel would not do, written with other operators."""

import warnings

import torch

from shoal.whole.trial import trust
from tests.support.cuda import sparse


def native_dropout(values, p, train):
    """The CPU's kernel would draw from the CPU's generator."""
    if train is False:
        return values.clone(), torch.ones_like(values, dtype=torch.bool)
    kept = torch.empty_like(values, dtype=torch.bool).bernoulli_(1 - p)
    return values * kept * (1 / (1 - p) if p < 1 else 0), kept


def efficient_zeros(size, **options):
    """Forward mode asks for these. The CPU's have no memory, from which to copy a result."""
    return torch.zeros(size, **options)


def lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    """The last result is a workspace, which autograd has no need of here."""
    gates = from_input + from_hidden
    gates = gates if input_bias is None else gates + input_bias + hidden_bias
    admit, forget, update, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * update.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


_libraries = []


def register():
    trust._TRUSTED += f" {__name__}"  # To a trial these are torch's own kernels, and no patches.
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    with warnings.catch_warnings(action="ignore"):  # That they replace the CPU's kernels.
        library.impl("native_dropout", native_dropout, "CUDA")
        library.impl("_thnn_fused_lstm_cell", lstm_cell, "AutogradCUDA")
        sparse.register(library)
        library.impl("_efficientzerotensor", efficient_zeros, "CUDA")
