"""A run on GPUs resumes as if it had never stopped, and its checkpoint opens without them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shoal
from tests.support import cuda, harness, resumable
from tests.support.whole import batch, mlp, seed


def per_replica(strategy, folder, stop=None, dropout=0.3):
    result = resumable.train(
        strategy, folder, stop, dropout=dropout, norm=True, kind=torch.optim.AdamW, every=4
    )
    return result and result[0]


def whole_batch(strategy, folder, stop=None):
    seed(0)
    model = strategy.distribute(mlp(nn.BatchNorm1d(16), nn.Dropout(0.3)).cuda())
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    checkpointer = shoal.Checkpointer(strategy, folder, model=model, optimizer=optimizer, every=4)
    for step in range(checkpointer.restore(), stop or 6):
        x, y = (part.cuda() for part in batch())
        optimizer.zero_grad()
        F.cross_entropy(model(x + torch.randn_like(x)), y).backward()
        optimizer.step()
        checkpointer.save(step + 1)
    checkpointer.wait()
    return model.state_dict()


@pytest.mark.slow
def test_resuming(tmp_path):
    def on_gpus(strategy):
        for train in (per_replica, whole_batch):
            seed(0)
            unbroken = train(strategy, tmp_path / f"{train.__name__}-unbroken")
            train(strategy, tmp_path / train.__name__, stop=4)
            resumed = train(strategy, tmp_path / train.__name__)
            torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
        per_replica(strategy, tmp_path / "moved", stop=4, dropout=0)

    def on_the_cpu(strategy):
        return [per_replica(strategy, tmp_path / name, dropout=0) for name in ("moved", "cpu")]

    cuda.run(2, on_gpus, gpus=cuda.at_most(2))
    ((resumed, unbroken),) = harness.run(1, on_the_cpu)
    torch.testing.assert_close(resumed, unbroken, rtol=1e-8, atol=1e-8)
