"""The manual's recipe for Ray Train, on a real Ray of one node: `make test-ray`."""

import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.schedulers import recipes
from tests.schedulers.recipes import STEPS, steps_taken, wait_until
from tests.support.harness import ROOT

pytestmark = pytest.mark.timeout(600)

RAY = "python -m ray.scripts.scripts"
START = (
    f"{RAY} start --head --block --node-ip-address 127.0.0.1 --port 6379 "
    "--include-dashboard false --disable-usage-stats --num-cpus 3 --num-gpus 0 "
    "--object-store-memory 100000000"
)


@pytest.fixture
def cluster(network, tmp_path):
    """The variables by which `ray.init` finds it."""
    with tempfile.TemporaryDirectory() as home:  # A short path, for Ray's Unix sockets.
        # Without this file Ray asks the clouds' metadata servers where it is, even with usage
        # statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        variables = recipes.environment(ROOT / "build/ray") | {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "",  # Or `ray start` reports that they are off.
            # Despite its name, this is what stops Ray from finding its own address by the
            # route to a public one.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_worker_niceness": "0",  # By default any other work starves the workers.
            "PROBE_FOLDER": str(tmp_path),
        }
        recipes.shell(f"{RAY} get-auth-token --generate", home, variables)  # Kept in that home.
        with open(log := Path(home, "log"), "w") as file:
            head = subprocess.Popen(
                START.split(), env=variables | {"PYTHONUNBUFFERED": "1"}, stdout=file, stderr=file
            )
        try:
            wait_until(lambda: "runtime started" in log.read_text() or head.poll(), log.read_text)
            assert head.poll() is None, log.read_text()
            yield variables | {"RAY_ADDRESS": "127.0.0.1:6379"}
        finally:
            head.terminate()
            head.wait(recipes.PATIENCE)


def test_ray_restarts_a_killed_worker_and_the_job_ends_as_one_process_would(cluster, tmp_path):
    recipes.write_recipes(tmp_path)
    (tmp_path / "kill-1-at-13").touch()
    print(recipes.shell(f"python train_on_ray.py {tmp_path}/run", tmp_path, cluster))
    steps = steps_taken(tmp_path)
    assert len(steps) == 3
    # Ray may end the survivors before they have saved. The job then goes back to step 10.
    assert steps["1-on-head"] in (STEPS, STEPS[:13] + STEPS[10:])
    recipes.assert_trained_as_one_process(tmp_path / "run")
