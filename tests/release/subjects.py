"""The public objects that `interface.toml` names, and the help of the public commands."""

import contextlib
import io
import re
import runpy
import sys
from functools import reduce

import torch
from torch.utils.data import DataLoader

import shoal


def public_objects():
    """`shoal`'s names, and in lower case an instance of each kind that users are handed."""
    strategy, handed = shoal.MirroredStrategy(["cpu:0", "cpu:1"]), {}

    class Keep(shoal.Algorithm):
        def attach(self, replica, model, optimizers):
            handed["replica"] = replica
            return []

    def own_batches(context):
        handed["input_context"] = context
        return [torch.zeros(1)] * 2

    model = torch.nn.Linear(1, 1)
    model, _ = strategy.prepare(model, torch.optim.SGD(model.parameters()), algorithm=Keep())
    own = strategy.distribute_datasets_from_function(own_batches)
    list(own)
    strategy.run(lambda: handed.update(context=shoal.replica_context()))
    with strategy.scope():
        variable = shoal.Variable(0.0, aggregation="sum")
        on_read = shoal.Variable(0.0, aggregation="sum", synchronization="on_read")
    return (
        vars(shoal)
        | handed
        | {
            "strategy": strategy,
            "store": handed["replica"].store,
            "batches": strategy.distribute_dataset(DataLoader(torch.zeros(2), 2)),
            "own_batches": own,
            "loader": shoal.OneDeviceStrategy("cpu").distribute(DataLoader(torch.zeros(2), 2)),
            "variable": variable,
            "on_read_variable": on_read,
            "per_replica": shoal.PerReplica([0, 1]),
            "mirrored": strategy.reduce_to("sum", shoal.PerReplica([torch.ones(1)] * 2), variable),
            "cluster": shoal.ClusterSpec({"worker": ["127.0.0.1:2222"]}),
            "monitor": shoal.GradientMonitor(),
        }
    )


def find(objects, path):
    first, *rest = path.split(".")
    return reduce(getattr, rest, objects[first])


def flags_of(command):
    """The flags that `--help` lists. It changes `sys.argv`, so call it in its own process."""
    sys.argv = [*command.split(), "--help"]
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        runpy.run_module("shoal", run_name="__main__")
    headings = re.findall(r"^  (-.*?)(?:  |$)", text.getvalue(), re.MULTILINE)
    return re.findall(r"(?<!\S)-[\w-]+", " ".join(headings))
