import pytest
import torch

from shoal.strategies.sharded import OLDEST_TORCH


@pytest.fixture(autouse=True)
def _needs_a_torch_that_can_shard():
    if torch.__version__ < OLDEST_TORCH:
        pytest.skip(f"sharding needs torch {OLDEST_TORCH}")
