import math
import shutil

import pytest
import torch

from shoal.check.comparison import compare, norm
from shoal.check.records import TensorStore

EXPECTED = torch.randn(50, 20, generator=torch.Generator().manual_seed(0))


def gradients(found, expected=EXPECTED, precision="float32", total_norm=100.0):
    return compare("gradient", "w", found, expected, precision, total_norm)


@pytest.mark.parametrize(
    ("precision", "rounding", "error"),
    [("float32", 1e-4, 1e-2), ("float64", 1e-10, 1e-5), ("bfloat16", 2e-2, 0.2)],
)
def test_the_tolerance_follows_the_precision(precision, rounding, error):
    expected = EXPECTED.double()
    assert gradients(expected * (1 + rounding), expected, precision) is None
    difference = gradients(expected * (1 + error), expected, precision)
    assert (difference.size, difference.ratio) == pytest.approx((error, 1 + error))


def test_a_gradient_that_is_only_rounding_is_measured_against_its_neighbours():
    assert gradients(EXPECTED * 1e-7, EXPECTED * -1e-7) is None
    assert gradients(EXPECTED * 1e-7, EXPECTED * -1e-7, total_norm=1e-5).size == pytest.approx(2)


def test_an_unrelated_tensor_is_no_multiple():
    assert gradients(EXPECTED.flip(0)).ratio is None


def test_weights_are_held_more_tightly_than_gradients_even_under_autocast():
    assert compare("weight", "w", EXPECTED * 1.0001, EXPECTED, "bfloat16", 100.0) is not None


def test_integers_must_be_equal():
    count = torch.tensor(1_000_000)
    assert compare("buffer", "n", count + 1, count, "bfloat16", 1e6) is not None


def test_other_shapes_and_new_non_finite_values_are_named():
    assert "shape (49, 20), not (50, 20)" in gradients(EXPECTED[1:]).remark
    assert gradients(EXPECTED / 0).remark == "is not finite"
    mask = torch.tensor([1.0, -math.inf])
    assert compare("buffer", "mask", mask * (1 + 1e-6), mask, "float32", 0.0) is None


@pytest.mark.parametrize(
    "tensor",
    [EXPECTED.T, EXPECTED.bfloat16(), EXPECTED.relu().to_sparse(1), EXPECTED * 1j, torch.tensor(3)],
)
def test_the_store_gives_back_what_it_got_and_keeps_it_once(tensor, tmp_path):
    store = TensorStore(tmp_path)
    for moment in ("first", "second"):
        store.write(moment, {"w": tensor}, norm(tensor), "float32")
    recording = store.read("second")
    assert torch.equal(store.load(recording.digests["w"]).to_dense(), tensor.to_dense())
    assert recording.total_norm == pytest.approx(tensor.to_dense().abs().double().norm().item())
    assert len(list(tmp_path.glob("*.safetensors"))) == 1


def test_the_store_does_not_fill_the_disk(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1 << 20)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(OSError, match="nearly full"):
        TensorStore(tmp_path).write("first", {"w": EXPECTED}, 1.0, "float32")
