"""The entries of what `prepare` takes: models, optimizers and algorithms."""

import logging
from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, final

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from shoal import compat
from shoal.base.errors import CheckpointError
from shoal.base.nests import map_tensors, tensors_in
from shoal.checkpoint.entries.accumulation import Accumulation
from shoal.checkpoint.entries.entry import About, Entry, Frozen, tensor_misfits, unshared
from shoal.checkpoint.format.records import merged
from shoal.compat.sharding import is_shard, require_whole_model, require_whole_tensors
from shoal.groups.calls import describe
from shoal.state.optimizers import parameters_of
from shoal.step.prepared import PreparedModel
from shoal.strategies.local import LocalReplicas

log = logging.getLogger("shoal")


class _Copied(Entry):
    """Something of which `prepare` gives each replica a copy."""

    def __init__(self, name: str, thing: Any, local: LocalReplicas) -> None:
        copies = local.copies_of(thing)
        super().__init__(name, thing if copies is None else copies.primary, local)
        self._proxy = thing  # It keeps the copies alive.

    @property
    def copies(self) -> Sequence[Any]:
        copies = self.local.copies_of(self.thing)
        return [self.thing] if copies is None else copies.copies

    @property
    def holders(self) -> Sequence[Any]:
        """Those whose state counts. Under central storage the copies are only views."""
        return self.copies if self.local.context.central_device is None else [self.thing]

    def states(self) -> list[Any]:
        return [self._get(each) for each in self.holders] * (self.local.count // len(self.holders))

    def load(self, states: Sequence[Any]) -> None:
        if len(self.holders) == 1:
            self._set(self.thing, states[0])
        else:
            self.local.for_each(lambda index: self._set(self.holders[index], states[index]))

    @abstractmethod
    def _get(self, holder: Any) -> Any: ...

    @abstractmethod
    def _set(self, holder: Any, state: Any) -> None: ...


@final
class ModelEntry(_Copied):
    kind = "model"

    def refuse_foreign_shards(self) -> None:
        require_whole_model(self.thing, f"The Checkpointer's `{self.name}`")

    def records(self, index: int) -> dict[str, PreparedModel]:
        """Those of the prepared models in a replica's copy, by their paths in it."""
        modules = self.copies[index].named_modules() if index < len(self.copies) else ()
        found = {compat.plain_key(path): PreparedModel.of(module) for path, module in modules}
        return {path: record for path, record in found.items() if record}

    def states(self) -> list[Any]:
        for record in self.records(0).values():
            record.notify("before_saving_weights")
        states = super().states()
        if any(map(is_lazy, states[0].values())):
            raise ValueError(f"`{self.name}` is lazy and has no weights yet. Save after a step.")
        return states

    def states_to_note(self) -> list[Any]:
        return super().states()  # Only a parameter server has to be told first.

    def load(self, states: Sequence[Any]) -> None:
        def finish_preparing(index: int) -> None:
            for record in self.records(index).values():
                if record.finish is not None:
                    record.finish()

        def announce(index: int) -> None:
            for record in self.records(index).values():
                record.notify("after_replacing_weights")

        if any(record.finish for record in self.records(0).values()):
            super().load(states)  # This gives lazy layers their shapes.
            self.local.for_each(finish_preparing)
        super().load(states)
        self.local.for_each(announce)

    def misfits(self, about: About, state: Any) -> Iterator[str]:
        own = self._get(self.thing)
        for key in own | state:
            if key not in state or key not in own:
                yield f"`{key}` is only in the {'model' if key in own else 'checkpoint'}"
            elif isinstance(own[key], Tensor) and not is_lazy(own[key]):
                yield from tensor_misfits(f"`{key}`", state[key], own[key])

    def resize(self, states: list[Any], size: int) -> list[Any]:
        """Replicas that had drifted apart are averaged, as `synchronize` would."""
        return [{key: merged([state[key] for state in states]) for key in states[0]}] * size

    def _tensors(self) -> dict[str, Tensor]:
        if not any(map(is_shard, self.thing.parameters())):
            return {}
        own = self._get(self.thing).items()
        return {f"{self.name}/{key}": value for key, value in own if isinstance(value, Tensor)}

    def _get(self, holder: nn.Module) -> dict[str, Any]:
        return {compat.plain_key(k): v for k, v in holder.state_dict(keep_vars=True).items()}

    def _set(self, holder: nn.Module, state: Any) -> None:
        def value_of(key: str) -> Any:
            value = state[compat.plain_key(key)]
            # Loading copies tensors, but hands extra state to the module as it is.
            return unshared(value) if compat.is_extra_state(key) else value

        compat.load_by_key(holder, value_of)


@final
class OptimizerEntry(_Copied):
    kind = "optimizer"
    models: Sequence[ModelEntry] = ()  # They give its parameters names.

    def refuse_foreign_shards(self) -> None:
        named = ((f"parameter {n}", each) for n, each in enumerate(parameters_of(self.thing)))
        require_whole_tensors(named, f"The Checkpointer's `{self.name}`")

    def about(self) -> About:
        groups = [group["params"] for group in self.thing.param_groups]
        forms = [[None if is_lazy(p) else describe(p.dtype, p.shape) for p in g] for g in groups]
        known = {
            id(parameter): f"{model.name}.{compat.plain_key(key)}"
            for model in sorted(self.models, key=lambda model: model.name)
            for key, parameter in model.thing.named_parameters()
        }
        names = [known.get(id(parameter)) for parameter in parameters_of(self.thing)]
        return {"class": type(self.thing).__name__, "parameters": forms, "names": names}

    def form(self) -> object:
        return [len(group["params"]) for group in self.thing.param_groups]

    def misfits(self, about: About, state: Any) -> Iterator[str]:
        own = self.about()
        saved, groups = about["parameters"], own["parameters"]
        if about["class"] != own["class"]:
            yield f"it is {about['class']} in the checkpoint, and {own['class']} here"
        elif (then := list(map(len, saved))) != (now := list(map(len, groups))):
            yield f"its `param_groups` have {then} parameters in the checkpoint, and {now} here"
        else:
            for number, pair in enumerate(zip(saved, groups, strict=True)):
                for index, (old, new) in enumerate(zip(*pair, strict=True)):
                    if new not in (None, old):
                        where = f"parameter {index} of group {number}"
                        yield f"{where} is {old} in the checkpoint, and {new} here"
            for old, new in zip(about["names"], own["names"], strict=True):
                if old != new and None not in (old, new) and old in own["names"]:
                    yield f"`{new}` stands where `{old}` did"

    def freeze(self, copies_weights: bool) -> Frozen | None:
        """Until its next step, only a scheduler changes it. Each step compares the replicas'."""
        optimizer = self.thing
        if copies_weights or self.local.count > 1 or not _is_torchs(optimizer):
            return None
        settings = [
            {
                k: v.clone() if isinstance(v, Tensor) else v
                for k, v in group.items()
                if k != "params"
            }
            for group in optimizer.param_groups
        ]
        held = [value for state in optimizer.state.values() for value in state.values()]

        def states() -> list[Any]:
            now = [value for state in optimizer.state.values() for value in state.values()]
            if [*map(id, now)] != [*map(id, held)]:
                raise CheckpointError(f"`{self.name}` had been changed by hand")
            (state,) = self.states()
            pairs = zip(settings, state["param_groups"], strict=True)
            return [state | {"param_groups": [old | {"params": n["params"]} for old, n in pairs]}]

        dense = [each for each in held if isinstance(each, Tensor) and not each.is_sparse]
        return Frozen(states, weights=dense)

    def shards(self) -> dict[str, Tensor]:
        numbered = enumerate(parameters_of(self.thing))
        return {f"{self.name}/state/{n}": each for n, each in numbered if is_shard(each)}

    def keys_to_shard(self, saved: Mapping[str, Tensor], sharded: Collection[str]) -> list[str]:
        """A sharded parameter's state, if of its shape or saved so. It need not exist here yet."""
        parameters = self.shards()
        return [
            key
            for key, tensor in saved.items()
            if (parameter := parameters.get("/".join(key.split("/")[:3]))) is not None
            if tensor.shape == parameter.shape or key in sharded
        ]

    def _get(self, holder: Optimizer) -> Any:
        return holder.state_dict()

    def _set(self, holder: Optimizer, state: Any) -> None:
        numbers = [number for group in state["param_groups"] for number in group["params"]]

        def lay_out(optimizer: Optimizer) -> None:
            # Loading casts state to its parameter's dtype, which loses bits. And fused kernels
            # take for granted that the two lie alike in memory.
            for number, parameter in zip(numbers, parameters_of(optimizer), strict=True):
                for name, saved in state["state"].get(number, {}).items():
                    loaded = optimizer.state[parameter].get(name)
                    if is_shard(parameter) and any(each.ndim for each in tensors_in(saved)):
                        beside = partial(_for_loading, parameter)
                        optimizer.state[parameter][name] = map_tensors(beside, saved)
                    elif not isinstance(saved, Tensor) or saved.is_sparse or loaded is None:
                        optimizer.state[parameter][name] = unshared(loaded)
                    else:
                        like = parameter if saved.shape == parameter.shape else loaded
                        fresh = torch.empty_like(like, dtype=saved.dtype, device=loaded.device)
                        optimizer.state[parameter][name] = fresh.copy_(saved)

        with holder.register_load_state_dict_post_hook(lay_out, prepend=True):
            holder.load_state_dict(unshared({**state, "state": {}}) | {"state": state["state"]})


def _is_torchs(optimizer: Optimizer) -> bool:
    """Whether all of its state is in `state` and `param_groups`."""
    return type(optimizer).state_dict is Optimizer.state_dict


def _for_loading(parameter: Tensor, saved: Tensor) -> Tensor:
    """State with no rows of the parameter's, such as a mean by column, is kept by every replica."""
    if is_shard(saved):
        return saved
    return saved.to(parameter.device, copy=True) if saved.ndim else saved.clone()


@final
class GradientsEntry(Entry):
    """Those that an optimizer has yet to use. As a rule, a save waits until there are none."""

    kind = "gradients"
    is_optional = True

    def __init__(self, name: str, thing: OptimizerEntry, local: LocalReplicas) -> None:
        super().__init__(name, thing, local)
        self.accumulation = Accumulation(thing.holders[0])

    def states(self) -> list[Any]:
        if not self.accumulation.has_fresh_gradients():
            return [{}] * self.local.count
        return [
            {
                n: each.grad
                for n, each in enumerate(self._parameters(index))
                if each.grad is not None
            }
            for index in range(self.local.count)
        ]

    def load(self, states: Sequence[Any]) -> None:
        for index, state in enumerate(states):
            parameters = self._parameters(index)
            for number, saved in state.items():
                parameter = parameters[number]
                is_dense = not (saved.is_sparse or is_shard(saved))
                parameter.grad = (
                    torch.empty_like(parameter).copy_(saved)
                    if is_dense
                    else saved.to(parameter.device, copy=True)
                )

    def resize(self, states: list[Any], size: int) -> list[Any]:
        """The true gradient is the mean of the replicas'."""
        merged = {}
        for number in {number for state in states for number in state}:
            first, *rest = parts = [state[number] for state in states if number in state]
            is_one = len(parts) == len(states) and all(each is first for each in rest)
            merged[number] = first if is_one else sum(rest, first) / len(states)
        return [merged] * size

    def _tensors(self) -> dict[str, Tensor]:
        return {f"{self.name}/{n}": each for n, each in enumerate(self._parameters(0))}

    def _parameters(self, index: int) -> list[Tensor]:
        return parameters_of(self.thing.holders[index % len(self.thing.holders)])


@final
class AlgorithmEntry(Entry):
    """The state of the algorithms that are attached to a model's entry."""

    kind = "algorithm"
    _prepared: list[int] | None = None
    _records: Sequence[dict[str, PreparedModel]] = ()

    def about(self) -> About:
        return {"classes": {path: a.algorithm for path, a in self.thing.records(0).items()}}

    def states(self) -> list[Any]:
        self._prepared = None
        return self.states_to_note()

    def states_to_note(self) -> list[Any]:
        """The model is searched again only once another has been prepared."""
        if (prepared := [*map(id, self.local.replicas[0].models)]) != self._prepared:
            self._prepared = prepared
            self._records = [*map(self.thing.records, range(self.local.count))]
        return [{k: [a.algorithm, a.states()] for k, a in own.items()} for own in self._records]

    def load(self, states: Sequence[Any]) -> None:
        def load(index: int) -> None:
            for path, record in self.thing.records(index).items():
                algorithm, saved = states[index].get(path, [None, []])
                if algorithm == record.algorithm:
                    record.load(unshared(saved))
                elif self.local.context.ids[index] == 0:
                    log.info(
                        "The checkpoint is %s's, so %s starts afresh.",
                        algorithm,
                        record.algorithm,
                    )

        self.local.for_each(load)
