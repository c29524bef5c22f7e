"""Files that are put together from replicas' rows are what safetensors itself would read."""

from unittest.mock import patch

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load
from torch.testing import assert_close

from shoal.checkpoint.format import layout
from shoal.checkpoint.format.tensor_files import Form
from shoal.tensors.digests import bytes_of

DTYPES = [torch.bool, torch.int16, torch.bfloat16, torch.float32, torch.float64]
TENSORS = st.builds(
    lambda dtype, shape: torch.arange(torch.Size(shape).numel()).to(dtype).view(shape),
    st.sampled_from(DTYPES),
    st.lists(st.integers(0, 5), min_size=1, max_size=3),
)


@given(st.lists(TENSORS, min_size=1, max_size=6), st.integers(1, 5), st.integers(1, 99))
@settings(max_examples=40)
def test_any_rows_make_whole_files(tensors, size, quota):
    whole = {f"model/é{number}": tensor for number, tensor in enumerate(tensors)}
    forms = {key: Form.of(tensor) for key, tensor in whole.items()}
    held = {
        key: [len(form.byte_range(r, size)) for r in range(size)] for key, form in forms.items()
    }
    with patch.object(layout, "FILE_BYTES", 100):
        planned = layout.plan(forms, whole, size)
    written = {file.name: file.head for file in planned}
    for lane in range(size):
        for batch in layout.batches([file for file in planned if file.lane == lane], held, quota):
            assert sum(piece.nbytes for piece in batch) <= quota
            for file, key, root, start, stop in batch:
                written[file] += bytes(bytes_of(whole[key].chunk(size)[root])[start:stop].tolist())

    loaded = {}
    for file in planned:
        assert len(written[file.name]) == file.nbytes
        if file.keys:
            assert len(file.keys) == 1 or file.nbytes - len(file.head) <= 100
            loaded |= {f"model/{name}": each for name, each in load(written[file.name]).items()}
    assert_close(loaded, whole, rtol=0, atol=0)
