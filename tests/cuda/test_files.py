"""Files are written once and read in time, though hosts run ahead of their checks."""

import pytest
import torch
from torch import nn, optim

from tests.support import cuda


@pytest.mark.slow
def test_shared_guarded_and_own_files_in_every_step(tmp_path):
    def append(name):
        with open(tmp_path / name, "a") as file:
            file.write("x")

    def job(strategy):
        model = strategy.distribute(nn.Linear(4, 2).cuda())
        optimizer = optim.SGD(model.parameters(), 0.1)
        for step in range(12):
            optimizer.zero_grad()
            loss = model(torch.randn(6, 4).cuda()).sum()
            append(f"own-{strategy.replica_id}")
            loss.backward()
            optimizer.step()
            append("log")
            if strategy.is_chief:
                torch.save(step, tmp_path / "step.pt")
            assert torch.load(tmp_path / "step.pt") == step

    cuda.run(2, job)
    assert {(tmp_path / name).read_text() for name in ("log", "own-0", "own-1")} == {"x" * 12}
