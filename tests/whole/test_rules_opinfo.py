"""PyTorch's own sample inputs give the same results and gradients when they are split.

For every operator and more samples: `python -m tests.whole.test_rules_opinfo SAMPLES [NAME...]`.
"""

import random
import sys
import warnings
from itertools import islice

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from tests.support.harness import outcomes, unless_failed
from tests.support.splits import check, expectation, random_sizes

# They return memory that was never written, or need a compiler for GPUs.
UNDEFINED = ("empty", "new_empty", "jiterator")


def _is_dense(value):
    return torch.is_tensor(value) and value.layout is torch.strided


def _divide(rng, tensors):
    """Mostly, axes of one length are divided alike, so that rules apply."""
    lead = rng.choice([each for each in tensors if each.ndim])
    axis = rng.choice([0, rng.randrange(lead.ndim)])
    sizes = random_sizes(rng, lead.shape[axis], 3)

    def division(tensor):
        axes = [i for i, length in enumerate(tensor.shape) if length == sum(sizes)]
        if not axes or rng.random() < 0.3:
            return None
        return axis if axis in axes and rng.random() < 0.8 else rng.choice(axes), sizes

    return [(axis, sizes) if each is lead else division(each) for each in tensors]


def _check_sample(op, sample, rng):
    """Whether there was anything to compare."""
    leaves, spec = tree_flatten((sample.input, sample.args, sample.kwargs))
    tensors = [*filter(_is_dense, leaves)]
    if not any(each.ndim for each in tensors):
        return False

    def fn(*inputs):
        given = iter(inputs)
        first, args, kwargs = tree_unflatten(
            [next(given) if _is_dense(each) else each for each in leaves], spec
        )
        return sample.output_process_fn_grad(op(first, *args, **kwargs))

    for order in (2, 1, 0):  # As far as PyTorch itself can go.
        state = torch.get_rng_state()
        try:
            expected = expectation(fn, tensors, order)
        except RuntimeError:
            continue
        if not torch.equal(state, torch.get_rng_state()):  # Threads share one generator.
            return False
        tolerance = 1e-6 if op.supports_dtype(torch.float64, "cpu") else 1e-3
        check(fn, tensors, _divide(rng, tensors), order, expected, rtol=tolerance, atol=tolerance)
        return True
    return False


def sweep(samples, wanted):
    """The number of samples that were compared, and the failures."""
    # Importing this changes torch's global settings, so it is for a process of its own.
    from torch.testing._internal.common_methods_invocations import op_db

    warnings.simplefilter("ignore")
    compared, failures = 0, []
    for op in op_db:
        dtypes = [torch.float64, torch.float32, torch.int64, torch.complex128]
        dtype = next((each for each in dtypes if op.supports_dtype(each, "cpu")), None)
        if dtype is None or op.name.startswith(UNDEFINED) or not wanted(op.full_name):
            continue
        rng = random.Random(op.full_name)
        has_gradients = op.supports_autograd and dtype is not torch.int64
        inputs = [*islice(op.sample_inputs("cpu", dtype, requires_grad=has_gradients), 60)]
        for number in rng.sample(range(len(inputs)), min(samples, len(inputs))):
            try:
                compared += _check_sample(op, inputs[number], rng)
            except Exception as error:
                failures.append(f"{op.full_name}, sample {number}: {error!r:.300}")
    return compared, failures


@pytest.mark.slow
def test_a_sample_of_pytorchs_operators_is_right_on_split_tensors():
    def subset():
        return sweep(2, lambda name: random.Random(name).random() < 0.4)

    [(compared, failures)] = unless_failed(outcomes(1, subset))
    assert not failures
    assert compared > 300


if __name__ == "__main__":
    torch.set_num_threads(1)
    count, failed = sweep(int(sys.argv[1]), lambda name: name in sys.argv[2:] or not sys.argv[2:])
    print(*failed, f"{count} samples agreed, and {len(failed)} did not.", sep="\n")
