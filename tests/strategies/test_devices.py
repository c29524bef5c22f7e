"""Which GPU each process takes. The GPUs are simulated, so the processes meet as CPUs' would."""

import os
from types import SimpleNamespace

import pytest
import torch

from shoal.cluster.job import find_job
from shoal.strategies import devices
from tests.support.harness import outcomes


def gpus_taken(seen, local_ranks):
    """`seen[r]` has a letter for each GPU that process r is shown."""

    def work():
        own, current = seen[int(os.environ["RANK"])], []
        torch.cuda.is_available = lambda: True
        torch.cuda.device_count = lambda: len(own)
        torch.cuda.get_device_properties = lambda index: SimpleNamespace(
            multi_processor_count=1, uuid=own[index]
        )
        torch.cuda.set_device = current.append
        torch.distributed.is_nccl_available = lambda: False
        (device,), _ = devices.connect_worker(find_job(), None, "auto", 20)
        assert current[-1] == device
        return own[device.index]

    return outcomes(len(seen), work, env=lambda rank: {"LOCAL_RANK": local_ranks[rank]})


@pytest.mark.parametrize(
    ("seen", "local_ranks", "taken"),
    [
        pytest.param(["a", "b"], "  ", "ab", id="one-GPU pods"),
        pytest.param(["a", "b"], "01", "ab", id="a GPU for each task"),
        pytest.param(["ab", "ab"], "10", "ba", id="local ranks"),
        pytest.param(["ab", "cd", "ab", "cd"], "    ", "acbd", id="hosts filled in turn"),
        pytest.param(["ab", "cd", "ab", "cd"], "0123", "acbd", id="GPUs bound to sockets"),
        pytest.param(["ab", "ab"], "00", "ab", id="containers that see all"),
        pytest.param(["a", "b", "b"], "001", "abb", id="too few on one host"),
        pytest.param(["ab"] * 3, "012", "aba", id="too few, in turn"),
    ],
)
def test_each_process_gets_a_gpu_of_its_own_if_there_are_enough(seen, local_ranks, taken):
    assert gpus_taken(seen, local_ranks) == list(taken)
