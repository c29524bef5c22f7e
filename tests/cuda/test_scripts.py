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

SCRIPT = f"""
{{first}}
import sys
is_forked = "torch" in sys.modules
import json, os, torch, torch.nn.functional as F
{SIMULATE}
{{early}}
torch.manual_seed(0)
inputs = torch.randn(48, 8).cuda()
labels = (inputs.sum(1) > 0).long()
class_weights = torch.tensor([1.0, 2.0], device="cuda")
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 2)).cuda()
{{late}}
{SIMULATE_NCCL}
model = {{distribute}}(model.cuda())
optimizer, losses = torch.optim.SGD(model.parameters(), 0.5), []
for x, y in zip(inputs.split(16), labels.split(16)):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y, class_weights)
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
torch.save(model.state_dict(), os.environ["RESULTS"] + "/trained.pt")
model.load_state_dict(torch.load(os.environ["RESULTS"] + "/trained.pt"))

used = [i for i in range(torch.cuda.device_count()) if torch.cuda.max_memory_allocated(i)]
with open(f"{{{{os.environ['RESULTS']}}}}/{{{{os.environ.get('RANK', 'plain')}}}}.json", "w") as file:
    json.dump([losses, used, is_forked], file)
"""


def start(folder, words, *, first="", early="", late="", distribute="shoal.distribute"):
    text = SCRIPT.format(first=first, early=early, late=late, distribute=distribute)
    variables = {
        "CUDA_VISIBLE_DEVICES": ",".join(cuda.gpu_numbers(GPUS)),
        "PYTHONPATH": os.pathsep.join([str(harness.ROOT), os.environ.get("PYTHONPATH", "")]),
        "RESULTS": str(folder),
        "NCCL_SOCKET_IFNAME": "lo",
    }
    done = subprocess.run(
        [sys.executable, *words.split(), harness.script(folder, text)],
        env=os.environ | variables,
        cwd=harness.ROOT,
        capture_output=True,
        text=True,
        timeout=harness.DEADLINE,
    )
    assert done.returncode == 0, done.stderr
    assert "ShoalWarning" not in done.stderr
    return done.stderr, [json.loads(file.read_text()) for file in sorted(folder.glob("*.json"))]


@pytest.fixture(scope="module")
def plain_losses(tmp_path_factory):
    cuda.require()
    _, [(losses, _, _)] = start(tmp_path_factory.mktemp("plain"), "", distribute="")
    assert losses[-1] < losses[0]
    return losses


ALL = max(GPUS, 2)
FEW = ALL if cuda.THOROUGH else 2  # Of processes that each import torch.
NO_FORK = "import os; os.environ['CUDA_MODULE_LOADING'] = 'EAGER'"
TORCHRUN = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node"


@pytest.mark.parametrize(
    ("launcher", "n", "parts"),
    [
        ("-m shoal run -n", ALL, {"early": "import shoal"}),
        (TORCHRUN, FEW, {"early": "import shoal"}),
        ("-m shoal run -n", 2, {"late": "import shoal"}),
        ("-m shoal run -n", 2, {"first": NO_FORK, "late": "import shoal"}),
    ],
    ids=["shoal run", "torchrun", "late import", "late import and no fork"],
)
def test_each_replica_uses_only_its_own_gpu(tmp_path, plain_losses, launcher, n, parts):
    said, results = start(tmp_path, f"{launcher} {n}", **parts)
    losses, used, is_forked = zip(*results, strict=True)
    torch.testing.assert_close(losses, (plain_losses,) * n, rtol=1e-4, atol=1e-5)
    assert sorted(used) == sorted([rank % GPUS] for rank in range(n))
    assert set(is_forked) == {"shoal" in launcher and "first" not in parts}
    assert said.count(f"the job uses {n} of the {GPUS} GPUs") == (n < GPUS)
