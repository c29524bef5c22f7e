from collections import OrderedDict

import numpy as np
import torch

from shoal.groups.calls import named
from shoal.groups.messages import all_equal, broadcast_value
from tests.support.groups import run_on_group

CALL = named("a test")


def test_a_broadcast_value_arrives_whole():
    tensors = [torch.eye(2).to_sparse(), torch.tensor([1j], dtype=torch.complex128), torch.ones(0)]

    def member(group):
        value = {"tensors": tensors, "others": (b"", b"ab", np.int64(3))} if group.rank else None
        return broadcast_value(group, CALL, value, 1, torch.device("cpu"))

    received, _ = run_on_group("threads", 2, member)
    torch.testing.assert_close(received["tensors"], tensors)
    assert repr(received["others"]) == "(b'', b'ab', 3)"


def test_equality_is_of_contents_and_not_of_containers():
    pairs = [
        ({"a": torch.ones(2), "b": torch.zeros(1)}, OrderedDict(b=torch.zeros(1), a=torch.ones(2))),
        ([torch.Size([2]), np.int64(3)], [(2,), 3]),
        (torch.zeros(2), -torch.zeros(2)),
        ([1, 2], [2, 1]),
    ]
    found = run_on_group("threads", 2, lambda g: [all_equal(g, CALL, p[g.rank]) for p in pairs])
    assert found == [[True, True, False, False]] * 2
