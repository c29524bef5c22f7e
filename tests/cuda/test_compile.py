"""Compiled models on GPUs. The simulation has no Triton, so there the graphs run uncompiled."""

import pytest
import torch

from tests.support import cuda
from tests.support.models import fit, loader, network


@pytest.mark.slow
@pytest.mark.skipif(not cuda.THOROUGH, reason="costly; set ALL_CUDA_TESTS=1")
def test_a_compiled_model_equals_a_plain_one_in_both_kinds_of_loop():
    backend = "inductor" if cuda.REAL_GPUS else "aot_eager"

    def train(wrap, batches):
        model = network(width=8).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        fit(wrap(model), optimizer, batches)
        return model.state_dict()

    def job(strategy):
        batches = [(x.cuda(), y.cuda()) for x, y in loader(32)]
        expected = train(lambda model: model, batches)
        assert not torch.equal(expected["0.weight"].cpu(), network(width=8)[0].weight)
        shares = strategy.distribute_dataset(loader(32))
        for wrap, rows in (strategy.prepare, shares), (strategy.distribute, batches):
            result = train(lambda model, w=wrap: torch.compile(w(model), backend=backend), rows)
            torch.testing.assert_close(result, expected, rtol=1e-8, atol=1e-8)

    cuda.run(2, job, gpus=cuda.at_most(2))
