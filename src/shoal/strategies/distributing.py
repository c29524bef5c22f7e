"""The work behind `strategy.distribute`: checking its arguments, and handing them over."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DistributedSampler

from shoal import compat
from shoal.algorithms.equalising import copy_from_chief
from shoal.algorithms.replica import Replica
from shoal.algorithms.synchronous_sgd import SynchronousSGD
from shoal.base.arguments import module_classes, require_whole_number
from shoal.compat.sharding import is_sharded
from shoal.data.dataset import DistributedDataset
from shoal.sharding.model import require_unsharded
from shoal.step.prepared import PreparedModel
from shoal.strategies import preparing, sharded
from shoal.strategies.devices import keep_on_own_gpu
from shoal.whole.context import Context
from shoal.whole.loading.loader import DistributedLoader
from shoal.whole.model import DistributedModel

_ALREADY_DISTRIBUTED = (
    "This loader is already distributed. Distribute the plain `DataLoader` once, and iterate over "
    "what that returns."
)


def distribute_model(
    context: Context,
    model: nn.Module,
    batch_dim: Any,
    algorithm: Any,
    shard: Any,
    weights: Any,
    row_wise: Any,
    skip_padding: Any,
) -> None:
    replica = context.replica
    algorithm = SynchronousSGD() if algorithm is None else algorithm
    if not isinstance(algorithm, SynchronousSGD):
        raise ValueError(
            "`distribute` gives one process's answer, so its `algorithm` is a `SynchronousSGD`. "
            f"For {algorithm!r}, use `strategy.prepare(model, optimizer, algorithm=...)`."
        )
    if batch_dim is not None:
        batch_dim = require_whole_number("`batch_dim`", batch_dim, 0)
    row_wise = _read_row_wise(model, row_wise)
    if not isinstance(skip_padding, bool):
        raise TypeError(f"`skip_padding` is True or False, not {skip_padding!r:.80}.")
    options = batch_dim, repr(algorithm), shard, row_wise, skip_padding
    if (earlier := PreparedModel.of(model)) is not None and earlier.is_whole_batch:
        # As when a notebook's cell is run again.
        is_same = earlier in replica.models and earlier.options == options and weights is None
        if is_same and earlier.finish is None:
            if not any(map(is_sharded, model.parameters())):
                copy_from_chief(replica, model, [])
            return
        _undo(replica, earlier)
    for part in list(compat.uncompiled_module(model).modules())[1:]:
        record = PreparedModel.of(part)
        if record is not None and record.is_whole_batch and PreparedModel.of(model) is None:
            _undo(replica, record)  # A backbone that was trained first is now part of this model.
    preparing.check_arguments(replica, model, [], algorithm)
    sharder = sharded.plan(context, model, algorithm, shard)
    sharder = sharded.load(replica.group, replica.device, model, weights, sharder)
    if replica.num_replicas == 1 and not skip_padding:
        record = preparing.new_record(replica, model, [], algorithm)
        record.is_whole_batch, record.options = True, options
        return

    def divide(record: PreparedModel) -> None:
        assert record.gradients is not None
        plain = compat.uncompiled_module(model)
        settings = batch_dim, algorithm.global_batch_norm, row_wise, skip_padding
        record.own([DistributedModel(plain, record.gradients, context, *settings)])

    # The loss is the whole batch's however it is reduced, and BatchNorm is the model's business.
    averaging = dataclasses.replace(algorithm, reduction="mean", global_batch_norm=False)
    keep_on_own_gpu(model, replica.device)
    record = preparing.new_record(replica, model, [], averaging)
    record.is_whole_batch, record.options, record.loop = True, options, context.loop
    replica.is_asynchronous = False  # Even if an earlier model trained that way.
    replica.step.dropped_gradients.begin_step()
    preparing.attach(replica, record, model, [], averaging, sharder, then=divide)


def _undo(replica: Replica, record: PreparedModel) -> None:
    if (model := record.model()) is not None:
        require_unsharded(model)
    record.remove()
    replica.models.discard(record)


def _read_row_wise(model: nn.Module, row_wise: Any) -> tuple[type[nn.Module], ...]:
    if (classes := module_classes(row_wise)) is None:
        raise TypeError(
            f"`row_wise` takes classes of modules, not {row_wise!r:.80}: "
            "`row_wise=(EncoderLayer, DecoderLayer)`."
        )
    for kind in classes:
        if not any(isinstance(module, kind) for module in model.modules()):
            raise ValueError(
                f"`row_wise` names {kind.__name__}, but the model has no such module. "
                "`strategy.explain(model)` gives the classes of those that are opened."
            )
    return classes


def distribute_loader(context: Context, loader: Any, has_options: bool) -> DistributedLoader:
    if isinstance(loader, (DistributedLoader, DistributedDataset)):
        raise ValueError(_ALREADY_DISTRIBUTED)
    if not _may_hold_batches(loader):
        raise TypeError(
            f"`distribute` takes one model or one loader, and this {type(loader).__name__} is "
            "neither. Call `model = distribute(model)` and, if loading is costly, `loader = "
            "distribute(DataLoader(dataset, batch_size=...))`. An optimizer needs no call."
        )
    if has_options:
        raise ValueError(
            "`batch_dim`, `algorithm`, `shard`, `weights`, `row_wise` and `skip_padding` are a "
            "model's options, and this is a loader. Give them to `distribute(model, ...)`, and "
            "none to `distribute(loader)`."
        )
    samplers = [getattr(loader, name, None) for name in ("sampler", "batch_sampler")]
    samplers += [getattr(sampler, "sampler", None) for sampler in samplers]
    if any(isinstance(sampler, DistributedSampler) for sampler in samplers):
        raise ValueError(
            "A `DistributedSampler` gives each replica other batches, but under `distribute` all "
            "have the same. Use `DataLoader(dataset, batch_size=global_batch_size, shuffle=True)`."
        )
    return DistributedLoader(loader, context)


def require_plain_loader(loader: Any) -> None:
    if isinstance(loader, DistributedLoader):
        raise ValueError(_ALREADY_DISTRIBUTED)


def _may_hold_batches(thing: Any) -> bool:
    if isinstance(thing, (list, tuple)):
        return not any(isinstance(item, (nn.Module, nn.Parameter, Optimizer)) for item in thing)
    is_one_value = isinstance(thing, (Mapping, Tensor, np.ndarray, str, bytes))
    return isinstance(thing, Iterable) and not is_one_value


def explain(model: Any, num_replicas: int) -> str:
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    found = (compat.hooks.attached(module, DistributedModel) for module in modules)
    if reports := [
        each.report.explain() + each.padding.explain() for each in found if each is not None
    ]:
        return "\n\n".join(reports)
    records = [record for record in map(PreparedModel.of, modules) if record is not None]
    if records and num_replicas == 1:
        return "There is one replica, so nothing is divided. Start more with `shoal run -n 4`."
    if records and records[0].finish is not None:
        return "The model has not been called yet, so nothing is known of how it divides."
    raise ValueError("This is not a distributed model. Pass what `strategy.distribute` returned.")
