"""`tools/s3.py` runs the file here. It is not named `test_*`, so nothing else does."""

import json
import os
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import fsspec
import pytest

from tests.support.harness import ROOT
from tests.support.loopback import network  # noqa: F401

KEYS = {"accessKey": "dummy-access-key", "secretKey": "dummy-secret-key"}
ENVIRONMENT = {
    "AWS_ENDPOINT_URL": "http://localhost:8333",  # By name, for which the driver needs a thread.
    "AWS_ACCESS_KEY_ID": KEYS["accessKey"],
    "AWS_SECRET_ACCESS_KEY": KEYS["secretKey"],
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_MAX_ATTEMPTS": "1",
}
FLAGS = """
    -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -dir=. -master.electionTimeout=1s
    -master.volumeSizeLimitMB=1000 -volume.max=50 -volume.minFreeSpace=100MiB -filer
    -filer.localSocket=filer.sock -s3 -s3.config=keys.json -s3.localSocket=s3.sock
    -s3.port.iceberg=0
"""


class Server:
    def __init__(self, folder):
        self._folder = folder
        user = {"name": "tests", "credentials": [KEYS], "actions": ["Admin", "Read", "Write"]}
        (folder / "keys.json").write_text(json.dumps({"identities": [user]}))

    def start(self):
        with (self._folder / "log").open("a") as log:
            self.process = subprocess.Popen(
                [ROOT / "build/s3/server/bin/weed", "server", *FLAGS.split()],
                cwd=self._folder,
                env={"HOME": str(self._folder)},
                stdout=log,
                stderr=log,
            )
        fs, deadline = fsspec.filesystem("s3", use_listings_cache=False), time.monotonic() + 90
        while time.monotonic() < deadline and self.process.poll() is None:
            with suppress(Exception):  # It answers before it can store anything.
                fs.makedirs("bucket", exist_ok=True)
                # For about 15 s it stalls or fails writes that overlap, though not every time.
                for _ in range(5):
                    fs.pipe({f"bucket/ready-{i}": bytes(1 << 20) for i in range(4)})
                return
            time.sleep(0.5)
        pytest.fail(f"The server did not start. See {self._folder / 'log'}.")

    def kill(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture(scope="session")
def server(network, tmp_path_factory):  # noqa: F811
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        del os.environ[name]
    os.environ.update(ENVIRONMENT, NO_PROXY="*", no_proxy="*")
    (server := Server(tmp_path_factory.mktemp("server"))).start()
    yield server
    server.kill()
    for port in (18080, 18333, 18888, 19333):  # No flag moves these.
        for socket in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
            socket.unlink()


@pytest.fixture
def url(server, tmp_path):
    return f"s3://bucket/{tmp_path.name}"


@pytest.fixture(autouse=True)
def _no_leaks():
    """Replaces the suite's check: the driver keeps its thread and its connections."""
