"""What each replica runs for `shoal bench save`."""

import itertools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import torch
from torch import nn

from shoal import Checkpointer, MultiWorkerMirroredStrategy
from shoal.bench.timing import Comparison, turns

_TENSOR_BYTES = 1 << 22


def measure(nbytes: int, rounds: int, folder: Path) -> tuple[Comparison, float]:
    """How long each way of saving holds training; and the copies that a background save needs.

    Each writes a new file and drops an old one, outside the time where it can. Only Shoal flushes.
    """
    strategy, process = MultiWorkerMirroredStrategy(["cpu"]), psutil.Process()
    count = max(1, round(nbytes / 3 / _TENSOR_BYTES))  # Adam keeps two more of each.
    model = nn.ParameterList([torch.randn(_TENSOR_BYTES // 4) for _ in range(count)])
    model, optimizer = strategy.prepare(model, torch.optim.Adam(model.parameters(), fused=True))
    torch.stack([parameter.sum() for parameter in model]).sum().backward()
    optimizer.step()

    with tempfile.TemporaryDirectory(prefix="shoal-bench-", dir=folder) as own:
        root, steps = Path(strategy.broadcast(own)), itertools.count(1)
        behind, blocking = (
            Checkpointer(strategy, root / str(b), keep=1, background=b, m=model, o=optimizer)
            for b in (True, False)
        )

        def save_with_torch() -> None:
            if strategy.is_chief:
                torch.save([model.state_dict(), optimizer.state_dict()], root / "torch.pt")

        def hold(save: Callable[[], None]) -> float:
            strategy.barrier()
            start = time.perf_counter()
            save()
            strategy.barrier()
            seconds = time.perf_counter() - start
            behind.wait()
            (root / "torch.pt").unlink(missing_ok=True)
            return seconds

        contenders = {
            "background": lambda: behind.save(next(steps)),
            "torch.save": save_with_torch,
            "blocking": lambda: blocking.save(next(steps)),
        }
        hold(contenders["blocking"])  # This maps the optimizer's state, which counts as memory.
        before = process.memory_info().rss
        times: dict[str, list[float]] = {name: [] for name in contenders}
        for name in turns(list(contenders), rounds):
            times[name].append(hold(contenders[name]))
        grown = strategy.reduce("sum", _peak_bytes() - before)
    return Comparison(times), grown / (3 * count * _TENSOR_BYTES)


def _peak_bytes() -> int:
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) << 10
