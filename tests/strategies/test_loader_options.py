"""`distribute` refuses a model's options for a loader, whatever their values."""

import inspect

import pytest
import torch

import shoal


def test_every_option_is_refused_with_a_loader_even_if_it_is_empty():
    strategy, batches = shoal.OneDeviceStrategy("cpu"), [torch.ones(2, 1)]
    parameters = inspect.signature(strategy.distribute).parameters.values()
    defaults = {each.name: each.default for each in parameters if each.kind is each.KEYWORD_ONLY}
    assert {"batch_dim", "shard", "weights", "row_wise"} <= defaults.keys()
    for name, default in defaults.items():
        for empty in (None, 0, "", [], (), {}):
            if empty != default:
                with pytest.raises(ValueError, match="a model's options"):
                    strategy.distribute(batches, **{name: empty})
    assert len(strategy.distribute(batches, **defaults)) == 1
