"""Setting up the namespaces in which `tools/schedulers.py` runs tests that start daemons."""

import os
import socket
import subprocess

import psutil
import pytest

SYSTEM_FILES = {
    "/etc/hosts": "127.0.0.1 localhost head\n127.0.0.11 node1\n127.0.0.12 node2\n",
    "/etc/resolv.conf": "nameserver 127.0.0.1\n",  # So that no query is aimed at a real one.
}


@pytest.fixture(scope="session")
def network(tmp_path_factory):
    """Loopback, with the names `head` (this host), `node1` and `node2` on it."""
    if os.getppid() != 1 or any(link.isup for link in psutil.net_if_stats().values()):
        pytest.exit("These start daemons, so run them by their `make` target.", 2)
    socket.sethostname("head")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    # Slurm resolves with AI_ADDRCONFIG, which finds nothing while 127.0.0.1 is the only address.
    subprocess.run(["ip", "address", "add", "127.0.0.11/8", "dev", "lo"], check=True)
    for path, text in SYSTEM_FILES.items():
        (private := tmp_path_factory.mktemp("etc") / "file").write_text(text)
        subprocess.run(["mount", "--bind", private, path], check=True)
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/dev/shm"], check=True)
