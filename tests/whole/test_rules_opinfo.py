"""PyTorch's own sample inputs give the same results and gradients when they are split.

CI takes the same 15% of the operators, and `make test-all` all of them.
For more samples: `python -m tests.whole.test_rules_opinfo SAMPLES [WORD...]`.
"""

import random
import sys
import warnings
from itertools import islice, product

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from tests.support.harness import outcomes, unless_failed
from tests.support.splits import check, expectation, is_dense, random_sizes

DTYPES = (torch.float64, torch.int64, torch.bool, torch.complex128)
PARTS = 6  # So that each ends well within the harness's deadline.
LEFT_OUT = (
    *("empty", "new_empty", "linalg.lstsq"),  # Two calls on plain tensors differ.
    *("resize_", "tensor_split"),  # They raise: the second if its *indices* are split.
    "nn.functional.linear_cross_entropy",  # It holds a lock that replicas' threads would share.
    "jiterator",  # It needs a GPU.
)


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
    tensors = [*filter(is_dense, leaves)]
    if not any(each.ndim for each in tensors):
        return False

    def fn(*inputs):
        given = iter(inputs)
        first, args, kwargs = tree_unflatten(
            [next(given) if is_dense(each) else each for each in leaves], spec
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
        check(fn, tensors, _divide(rng, tensors), order, expected, rtol=1e-5, atol=1e-6)
        return True
    return False


def sweep(samples, wanted):
    """The number of samples that were compared, and the failures."""
    # Importing this changes torch's global settings, so it is for a process of its own.
    from torch.testing._internal import common_methods_invocations as database

    # The original hides random draws, by restoring the generator.
    database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    warnings.simplefilter("ignore")
    compared, failures = 0, []
    for op, dtype in product(database.op_db, DTYPES):
        name = f"{op.full_name} {dtype}"
        if name.startswith(LEFT_OUT) or not (op.supports_dtype(dtype, "cpu") and wanted(name)):
            continue
        rng = random.Random(f"{name} {samples}")
        has_gradients = op.supports_autograd and (dtype.is_floating_point or dtype.is_complex)
        inputs = [*islice(op.sample_inputs("cpu", dtype, requires_grad=has_gradients), 60)]
        for number in rng.sample(range(len(inputs)), min(samples, len(inputs))):
            try:
                compared += _check_sample(op, inputs[number], rng)
            except Exception as error:
                failures.append(f"{name}, sample {number}: {error!r:.300}")
    return compared, failures


def _swept(wanted):
    [(compared, failures)] = unless_failed(outcomes(1, lambda: sweep(2, wanted)))
    assert not failures
    return compared


@pytest.mark.slow
def test_a_sample_of_pytorchs_operators_is_right_on_split_tensors():
    assert _swept(lambda name: random.Random(name).random() < 0.15) > 300


@pytest.mark.extra
@pytest.mark.parametrize("part", range(PARTS))
def test_all_of_pytorchs_operators_are_right_on_split_tensors(part):
    assert _swept(lambda name: random.Random(name).randrange(PARTS) == part) > 300


if __name__ == "__main__":
    torch.set_num_threads(1)
    words = sys.argv[2:] or [""]
    count, failed = sweep(int(sys.argv[1]), lambda name: any(word in name for word in words))
    print(*failed, f"{count} samples agreed, and {len(failed)} did not.", sep="\n")
