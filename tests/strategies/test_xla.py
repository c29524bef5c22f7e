"""XLAStrategy on torch_xla's CPU runtime. `make test-xla` runs these in their own environment."""

import os

import pytest
import torch
import torch.nn.functional as F

import shoal
from shoal.compat.losses import means_in
from tests.support.models import Plain, network
from tests.support.strategies import trainer

os.environ.update(PJRT_DEVICE="CPU", CPU_NUM_DEVICES="3")
pytest.importorskip("torch_xla")


def test_each_device_computes_for_one_replica():
    strategy = shoal.XLAStrategy()
    assert strategy.devices == tuple(torch.device("xla", index) for index in range(3))
    results = strategy.run(lambda: torch.ones((), device=strategy.device) + strategy.replica_id)
    assert [(str(r.device), r.item()) for r in strategy.local_results(results)] == [
        ("xla:0", 1),
        ("xla:1", 2),
        ("xla:2", 3),
    ]


def test_variables_are_only_on_the_cores_in_use():
    strategy = shoal.XLAStrategy(max_cores=2)
    with strategy.scope():
        v = shoal.Variable(1.0, aggregation="sum")
    strategy.run(lambda: v.assign_add(v * (1 + strategy.replica_id)))
    assert [(str(p.device), p.item()) for p in strategy.local_results(v)] == [
        ("xla:0", 4),
        ("xla:1", 4),
    ]


@pytest.mark.parametrize("weight", [None, torch.tensor([1.0, 2.0, 4.0])])
def test_a_mean_over_labels_shows_the_denominator_that_it_has_on_the_cpu(weight):
    def denominator(device):
        scores = torch.ones(4, 3, device=device, requires_grad=True)
        labels = torch.tensor([0, 2, -100, 2], device=device)
        loss = F.cross_entropy(scores, labels, None if weight is None else weight.to(device))
        return means_in([loss.grad_fn])[0].denominator.item()

    assert denominator("xla:0") == denominator("cpu") == (3 if weight is None else 9)


@pytest.mark.parametrize("norm", [False, True])
def test_the_same_answer_as_one_process(norm):
    def train(strategy):
        model = network(norm)
        model, optimizer = strategy.prepare(model, torch.optim.SGD(model.parameters(), 0.1, 0.9))
        trainer(strategy, model, optimizer)()
        return {name: tensor.cpu() for name, tensor in model.state_dict().items()}

    expected = train(Plain())
    assert not torch.equal(expected["0.weight"], network(norm)[0].weight)
    torch.testing.assert_close(train(shoal.XLAStrategy()), expected, rtol=1e-9, atol=1e-9)
