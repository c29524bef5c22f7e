"""On GPUs, replicas that differ in the whole-batch loop are found a little later, with no wait."""

import pytest
import torch
import torch.nn.functional as F

from shoal import Checkpointer, MismatchError
from tests.support import cuda, whole

pytestmark = pytest.mark.slow

FAULTY_STEP = 9  # Replicas compare more at the steps that are powers of two.


@pytest.mark.parametrize("what", ["different losses", "different batches", "drifted apart"])
def test_one_step_s_difference_is_found_in_the_next_few(what):
    def job(strategy):
        model = strategy.distribute(whole.mlp().cuda())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def step(fault=None):
            x, y = (each.cuda() for each in whole.batch())
            x[3] += fault == "different batches"
            model[0].bias.data += fault == "drifted apart"
            optimizer.zero_grad()
            F.cross_entropy(model(x), y.roll(int(fault == "different losses"))).backward()
            optimizer.step()
            torch.cuda.synchronize()

        for _ in range(1, FAULTY_STEP):
            step()
        with pytest.raises(MismatchError, match=what):  # noqa: PT012
            step(None if strategy.is_chief else what)
            step(), step()

    cuda.run(2, job)


def test_a_step_whose_losses_differed_is_not_saved(tmp_path):
    def job(strategy):
        model = strategy.distribute(whole.mlp().cuda())
        checkpointer = Checkpointer(strategy, tmp_path, every=FAULTY_STEP, model=model)
        with pytest.raises(MismatchError, match="different losses"):  # noqa: PT012
            for step in range(1, FAULTY_STEP + 1):
                factor = 1 + strategy.replica_id * (step == FAULTY_STEP)
                (model(whole.batch()[0].cuda()).sum() * factor).backward()
                checkpointer.save(step)

    cuda.run(2, job)
    assert not list(tmp_path.glob("step-*"))
