"""Scripts that were written for one GPU, and have the one line added, under real launchers."""

import json
import os
import subprocess
import sys

import pytest
import torch

from tests.support import cuda, harness

GPUS = cuda.REAL_GPUS or 8

# The simulation's package imports Shoal, and these scripts choose for themselves when to do that.
SIMULATE = """
import sys, types
if not torch.backends.cuda.is_built():
    package = sys.modules["tests.support.cuda"] = types.ModuleType("tests.support.cuda")
    package.__path__ = ["tests/support/cuda"]
    from tests.support.cuda import build, device
    device.load(build.library())
"""
SIMULATE_NCCL = """
if not torch.backends.cuda.is_built():
    from tests.support.cuda import batch_norm, kernels, nccl, process_groups
    for part in (kernels, batch_norm, nccl, process_groups):
        part.register()
"""

BUILD = """
torch.manual_seed(0)
inputs = torch.randn(48, 8).cuda()
labels = (inputs.sum(1) > 0).long()
class_weights = torch.tensor([1.0, 2.0]).cuda()
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 2)).cuda()
"""
TRAIN = """
optimizer = torch.optim.SGD(model.parameters(), 0.5)
losses = []
for x, y in zip(inputs.split(16), labels.split(16)):
    optimizer.zero_grad()
    loss = torch.nn.functional.cross_entropy(model(x), y, class_weights)
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
"""
REPORT = """
import json, os
folder = os.environ["RESULTS"]
torch.save(model.state_dict(), f"{folder}/trained.pt")
model.load_state_dict(torch.load(f"{folder}/trained.pt"))
used = [i for i in range(torch.cuda.device_count()) if torch.cuda.max_memory_allocated(i)]
with open(f"{folder}/{os.environ['RANK']}.json", "w") as file:
    json.dump([losses, used, is_forked], file)
"""


def start(folder, words, *, first="", early="", late=""):
    cuda.require()
    imports = "import torch; is_forked = '--template' in open('/proc/self/cmdline').read()"
    added = "model = shoal.distribute(model.cuda())"
    lines = first, imports, SIMULATE, early, BUILD, late, SIMULATE_NCCL, added, TRAIN, REPORT
    variables = {
        "CUDA_VISIBLE_DEVICES": ",".join(cuda.gpu_numbers(GPUS)),
        "PYTHONPATH": os.pathsep.join([str(harness.ROOT), os.environ.get("PYTHONPATH", "")]),
        "RESULTS": str(folder),
        "NCCL_SOCKET_IFNAME": "lo",
    }
    done = subprocess.run(
        [sys.executable, *words.split(), harness.script(folder, "\n".join(lines))],
        env=os.environ | variables,
        cwd=harness.ROOT,
        capture_output=True,
        text=True,
        timeout=harness.DEADLINE,
    )
    assert done.returncode == 0, done.stderr
    assert "ShoalWarning" not in done.stderr
    files = sorted(folder.glob("*.json"), key=lambda file: int(file.stem))
    return done.stderr, [json.loads(file.read_text()) for file in files]


def plain_losses():
    with torch.random.fork_rng([]):
        exec((BUILD + TRAIN).replace(".cuda()", ""), names := {"torch": torch})
    assert names["losses"][-1] < names["losses"][0]
    return names["losses"]


ALL = max(GPUS, 2)
FEW = ALL if cuda.THOROUGH else 2  # Of processes that each import torch.
COSTLY = pytest.mark.skipif(not cuda.THOROUGH, reason="costly; set ALL_CUDA_TESTS=1")
NO_FORK = "import os; os.environ['CUDA_MODULE_LOADING'] = 'EAGER'"
PRELOADED = (
    "import sys, shoal; at = [*sys.modules].index; assert at('shoal') < at('__shoal_worker__')"
)
TORCHRUN = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "n", "parts"),
    [
        pytest.param("-m shoal run -n", ALL, {"early": "import shoal"}, marks=pytest.mark.extra),
        ("-m shoal run -n", 2, {"first": PRELOADED}),
        (TORCHRUN, FEW, {"early": "import shoal"}),
        pytest.param("-m shoal run -n", 2, {"late": "import shoal"}, marks=COSTLY),
        ("-m shoal run -n", 2, {"first": NO_FORK, "late": "import shoal"}),
    ],
    ids=["shoal_run", "preloaded", "torchrun", "late_import", "late_import_and_no_fork"],
)
def test_each_replica_uses_only_its_own_gpu(tmp_path, launcher, n, parts):
    said, results = start(tmp_path, f"{launcher} {n}", **parts)
    losses, used, is_forked = zip(*results, strict=True)
    torch.testing.assert_close(losses, (plain_losses(),) * n, rtol=1e-4, atol=1e-5)
    assert list(used) == [[rank % GPUS] for rank in range(n)]
    assert set(is_forked) == {"shoal" in launcher and parts.get("first") != NO_FORK}
    assert said.count(f"the job uses {n} of the {GPUS} GPUs") == (n < GPUS)
