"""Between two hosts with a process each, gradients leave from `.grad` with no copy."""

import random
from unittest import mock

import pytest
import torch
from torch import nn

import shoal
from shoal.groups import distributed
from shoal.groups.calls import named
from shoal.step import bucketed_reducer
from tests.support.harness import run

HOSTS = {"env": lambda rank: {"SHOAL_HOST": "ab"[rank]}}


def test_the_mean_of_two_is_exact_for_any_lengths_and_only_reads_its_tensors():
    def work(strategy):
        group, call = strategy._replica.group, named("a mean")
        for seed in range(20):
            chance, generator = random.Random(seed), torch.Generator().manual_seed(seed)
            # The first case overfills the system's buffers, so both must read while they write.
            lengths = chance.choices([0, 1, 7, 8, 9, 300], k=5) if seed else [3, 1 << 20]
            distributed._PIECE_BYTES = chance.choice([8, 64, 1000]) if seed else 1 << 20
            dtype = chance.choice([torch.float32, torch.float64]) if seed else torch.float64
            both = torch.randn(2, sum(lengths), dtype=dtype, generator=generator)
            mine, output = both[group.rank].clone(), torch.empty_like(both[0])
            group.mean_of_two(call, output, mine.split(lengths))
            assert output.equal(both.sum(0) / 2)
            assert mine.equal(both[group.rank])
        with pytest.raises(shoal.MismatchError):
            group.mean_of_two(call, torch.empty(1 + group.rank), [torch.ones(1 + group.rank)])

    run(2, work, **HOSTS)


def test_gradients_of_any_layout_are_right_even_if_one_is_absent_or_changes_on_its_way():
    def gradients(strategy=None):
        torch.manual_seed(0)
        layers = nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 3, padding=1), nn.Conv2d(3, 3, 3, padding=1)
        model = nn.Sequential(*layers).double().to(memory_format=torch.channels_last)
        model, found = strategy.prepare(model) if strategy else model, []
        for step, images in enumerate(torch.randn(9, 2, 1, 3, 4, 4).double()):
            model.zero_grad(set_to_none=step != 3)
            if step == 7:  # The last layer's gradient has left by then.
                model[0].weight.register_hook(lambda g: (model[2].weight.grad.mul_(3), g)[1])
            for rank in [strategy.replica_id] if strategy else [0, 1]:
                hidden = model[:2](images[rank])
                loss = (hidden if (step, rank) == (5, 1) else model[2](hidden)).square().mean()
                loss.backward()
                if not strategy:
                    found.append(
                        [p.grad if p.grad is not None else 0 * p for p in model.parameters()]
                    )
                    model.zero_grad()
            if strategy:
                found.append([p.grad.clone() for p in model.parameters()])
            else:
                found.append([(a + b) / 2 for a, b in zip(found.pop(), found.pop(), strict=True)])
        return found

    def work(strategy):
        bucketed_reducer.BUCKET_BYTES = 64
        kind = distributed.DistributedGroup
        with mock.patch.object(
            kind, "mean_of_two", autospec=True, side_effect=kind.mean_of_two
        ) as m:
            torch.testing.assert_close(gradients(strategy), gradients(), rtol=0, atol=1e-14)
        assert m.call_count >= 3 * 6

    run(2, work, **HOSTS)
