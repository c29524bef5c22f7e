"""Hosts made of network namespaces, where this user may create them."""

from contextlib import ExitStack, contextmanager

import pytest

from shoal import ShoalError
from shoal.cli.bench import network


@contextmanager
def two_hosts(rate=None):
    with ExitStack() as stack:
        try:
            hosts = stack.enter_context(network.two_hosts(rate))
        except ShoalError as error:
            pytest.skip(str(error))
        yield hosts
