"""A short result of an evaluation, such as the next tokens, travels with its operands' digest."""

from unittest import mock

import pytest
import torch

import shoal
from tests.support.splits import on_threads, split

SCORES = torch.randn(5, 9, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("sizes", [(3, 2), (2, 0, 3), (1, 1, 1, 1, 1)])
def test_it_takes_one_exchange(sizes):
    @torch.no_grad()
    def job(communicator):
        group, bias = communicator.group, torch.arange(9.0)
        for dtype in torch.float64, torch.bfloat16, torch.long, torch.bool, torch.complex64:
            result = (split(SCORES, communicator, sizes) + bias).to(dtype)[:, ::2]
            with (
                mock.patch.object(group, "all_gather_bytes", wraps=group.all_gather_bytes) as sent,
                mock.patch.object(group, "broadcast_many") as broadcast,
            ):
                whole = result.gather_whole("a test")
            assert (sent.call_count, broadcast.call_count) == (1, 0)
            assert torch.equal(whole, (SCORES + bias).to(dtype)[:, ::2])
            whole.resize_(100)

    on_threads(len(sizes), job)


def test_operands_that_differ_are_still_found():
    @torch.no_grad()
    def job(communicator):
        scores = split(SCORES, communicator, (3, 2)) + torch.arange(9.0) * communicator.rank
        with pytest.raises(shoal.MismatchError, match=r"an operand of aten\.add"):
            scores.argmax(1).tolist()

    on_threads(2, job)
