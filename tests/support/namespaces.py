"""Hosts made of network namespaces, where this user may create them."""

import ctypes
from contextlib import ExitStack, contextmanager

import pytest

from shoal import ShoalError
from shoal.bench import network


@contextmanager
def two_hosts(rate=None):
    with ExitStack() as stack:
        try:
            hosts = stack.enter_context(network.two_hosts(rate))
        except ShoalError as error:
            pytest.skip(str(error))
        yield hosts


def move_to(host):
    """Put this thread, and whatever it starts from now on, on `host`."""
    with open(f"/var/run/netns/{host.name}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
