"""The work behind `strategy.distribute`: checking its arguments, and handing a model over."""

import dataclasses
from typing import Any

from torch import nn

from shoal.algorithms.synchronous_sgd import SynchronousSGD
from shoal.base import compat
from shoal.base.arguments import require_whole_number
from shoal.strategies import preparing
from shoal.training.prepared import PreparedModel
from shoal.whole.context import Context
from shoal.whole.model import DistributedModel


def distribute_model(context: Context, model: nn.Module, batch_dim: Any, algorithm: Any) -> None:
    replica = context.replica
    algorithm = SynchronousSGD() if algorithm is None else algorithm
    if not isinstance(algorithm, SynchronousSGD):
        raise ValueError(
            "`distribute` gives one process's answer, so its `algorithm` is a `SynchronousSGD`. "
            f"For {algorithm!r}, use `strategy.prepare(model, optimizer, algorithm=...)`."
        )
    if batch_dim is not None:
        batch_dim = require_whole_number("`batch_dim`", batch_dim, 0)
    preparing.check_arguments(replica, model, [], algorithm)
    if replica.num_replicas == 1:
        preparing.new_record(replica, model, [], algorithm)
        return

    def divide(record: PreparedModel) -> None:
        assert record.gradients is not None
        plain = compat.uncompiled_module(model)
        use_global = algorithm.global_batch_norm
        record.own([DistributedModel(plain, record.gradients, context, batch_dim, use_global)])

    # The loss is the whole batch's however it is reduced, and BatchNorm is the model's business.
    averaging = dataclasses.replace(algorithm, reduction="mean", global_batch_norm=False)
    if any(tensor.device.type == replica.device.type != "cpu" for tensor in model.parameters()):
        model.to(replica.device)  # "cuda" means this replica's GPU.
    record = preparing.new_record(replica, model, [], averaging)
    preparing.attach(replica, record, model, [], averaging, then=divide)


def explain(model: Any, num_replicas: int) -> str:
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    found = (compat.attached(module, DistributedModel) for module in modules)
    if reports := [each.report.explain() for each in found if each is not None]:
        return "\n\n".join(reports)
    records = [record for record in map(PreparedModel.of, modules) if record is not None]
    if records and num_replicas == 1:
        return "There is one replica, so nothing is divided. Start more with `shoal run -n 4`."
    if records and records[0].finish is not None:
        return "The model has not been called yet, so nothing is known of how it divides."
    raise ValueError("This is not a distributed model. Pass what `strategy.distribute` returned.")
