"""What each replica runs for `shoal bench train`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import psutil
import torch
import torch.distributed as dist

from shoal import MirroredStrategy, MultiWorkerMirroredStrategy, Strategy
from shoal.bench import gloo
from shoal.bench.contender import Contender
from shoal.bench.setup import Setup
from shoal.bench.timing import Comparison, compare, compare_in_windows
from shoal.bench.workloads import OPTIMIZERS


@dataclass(frozen=True)
class Result:
    step: Comparison
    global_batch_size: int
    model_bytes: int
    sent_bytes: dict[str, float]  # A step, by the host that sends most. Empty without a link.

    def samples_per_second(self, name: str) -> float:
        return self.global_batch_size / self.step.median(name)


@dataclass(frozen=True)
class Memory:
    """Proportional set size, which counts a shared page once over all the processes that map it."""

    highest_bytes: int
    added_bytes: int  # Over the size before the model was built.

    @classmethod
    def total(cls, replicas: list["Memory"]) -> "Memory":
        return cls(sum(r.highest_bytes for r in replicas), sum(r.added_bytes for r in replicas))


def measure(setup: Setup, rounds: int, seconds: float) -> Result:
    strategy = setup.make_strategy()
    contenders = {"Shoal": Contender(strategy, setup, "Shoal")}
    if setup.monitor_every:  # On a strategy of its own, so that the other pays for none of it.
        contenders["monitored"] = Contender(setup.make_strategy(), setup, "monitored")
    if setup.servers:  # DDP's group is the workers alone.
        gloo.join_on_one_host(strategy)
    else:
        dist.init_process_group("gloo")
    contenders |= {who: Contender(strategy, setup, who) for who in ("DDP", "limit")}

    if setup.straggler_seconds:
        independent = [who for who, each in contenders.items() if each.is_independent]
        periods = compare_in_windows(strategy, contenders, independent, rounds, seconds)
    else:
        periods = compare(strategy, contenders, rounds, seconds)
    step = {
        who: [t / each.period for t in periods.seconds[who]] for who, each in contenders.items()
    }
    result = Result(
        Comparison(step),
        strategy.reduce("sum", contenders["Shoal"].rows),
        contenders["Shoal"].model_bytes,
        {who: _sent_bytes(strategy, each) for who, each in contenders.items() if setup.link},
    )
    del contenders
    dist.destroy_process_group()
    return result


def measure_threads(workload: str, rounds: int, seconds: float) -> dict[str, Comparison]:
    """The chief runs every replica as a thread, while the other processes sleep."""
    setup, strategy = Setup(workload), MultiWorkerMirroredStrategy(["cpu"])
    dist.init_process_group("gloo")
    devices = [f"cpu:{index}" for index in range(strategy.num_replicas)]
    turns, threads = MirroredStrategy(devices), MirroredStrategy(devices, concurrent=True)
    contenders: dict[str, Callable[[], object]] = {
        "threads": partial(threads.run, Contender(threads, setup, "Shoal").step),
        "taking turns": partial(turns.run, lambda: None),
        "concurrent": partial(MirroredStrategy(devices, concurrent=True).run, lambda: None),
    }
    if not strategy.is_chief:
        contenders = dict.fromkeys(contenders, lambda: None)
    ddp = Contender(strategy, setup, "DDP")
    steps = {"threads": contenders.pop("threads"), "DDP": ddp.step}
    results = {"step": compare(strategy, steps, rounds, seconds)}
    results["run"] = compare(strategy, contenders, rounds, seconds / 5)
    del steps, ddp
    dist.destroy_process_group()
    return results


def memory(setup: Setup, who: str) -> Memory:
    """This replica's memory, at its highest over some steps."""
    strategy = setup.make_strategy()
    if who == "DDP":
        dist.init_process_group("gloo")

    def sample() -> int:
        strategy.barrier()
        nbytes = psutil.Process().memory_full_info().pss
        strategy.barrier()
        return int(nbytes)

    # The first optimizer imports torch's compiler, whose size has nothing to do with the model's.
    OPTIMIZERS[setup.optimizer]([torch.zeros(1)])
    before = sample()
    contender, highest = Contender(strategy, setup, who), 0
    for _ in range(max(10, contender.period)):
        contender.step()
        highest = max(highest, sample())
    del contender
    if who == "DDP":
        dist.destroy_process_group()
    return Memory(highest, highest - before)


def _sent_bytes(strategy: Strategy, contender: Contender, periods: int = 2) -> float:
    """What the busiest host sends a step, headers and acknowledgements included."""

    def read_counter() -> int:
        strategy.barrier()  # Everything has arrived,
        counters = psutil.net_io_counters(pernic=True)
        strategy.barrier()  # and nobody sends more until all have looked.
        return sum(each.bytes_sent for name, each in counters.items() if name != "lo")

    before = read_counter()
    for _ in range(periods):
        contender()
    most = strategy.all_reduce(torch.tensor(read_counter() - before), "max")
    return most.item() / (periods * contender.period)
