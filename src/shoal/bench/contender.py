"""One way to train a workload: with Shoal, with tuned DDP, or with no communication."""

import time
from functools import partial

from torch.nn.parallel import DistributedDataParallel

from shoal import GradientMonitor, Strategy
from shoal.bench.setup import Setup
from shoal.bench.workloads import build_for_training, train_step

_STRAGGLER_SLOWNESS = 4


class Contender:
    """`who` is "Shoal", "monitored", "DDP" or "limit". A call takes a whole period of steps, so
    that every turn holds its fair share of the ones that cost more."""

    def __init__(self, strategy: Strategy, setup: Setup, who: str) -> None:
        model, optimizer, x, y = build_for_training(
            setup.workload, strategy.replica_id, setup.optimizer
        )
        self.rows = len(x)
        self.model_bytes = sum(parameter.nbytes for parameter in model.parameters())
        self.is_independent = who == "limit" or (who != "DDP" and setup.is_asynchronous)
        self.period = 1
        if who == "DDP":
            model = DistributedDataParallel(model, gradient_as_bucket_view=True, static_graph=True)
        elif who != "limit" and setup.algorithm != "none":
            every = setup.monitor_every if who == "monitored" else None
            algorithm = setup.make_algorithm(GradientMonitor(every=every) if every else None)
            model, optimizer = strategy.prepare(model, optimizer, algorithm=algorithm)
            self.period = every or getattr(algorithm, "sync_every", 1)
        self._train = partial(train_step, model, optimizer, x, y)
        is_last = strategy.replica_id == strategy.num_replicas - 1
        self._sleep_seconds = setup.straggler_seconds * (_STRAGGLER_SLOWNESS if is_last else 1)

    def __call__(self) -> None:
        for _ in range(self.period):
            self.step()

    def step(self) -> None:
        if self._sleep_seconds:
            time.sleep(self._sleep_seconds)
        self._train()
