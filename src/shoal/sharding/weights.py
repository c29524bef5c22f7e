"""`weights=`: loading safetensors files into a model that may be on the meta device, or sharded.

loading = Loading(group, model, weights, device)  # All that can be refused is refused here.
...                                               # The model may now be sharded.
loading.finish()                                  # Each replica reads the rows that it holds.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from shoal import compat
from shoal.base.errors import (
    CheckpointError,
    MismatchError,
    ShoalError,
    first_difference,
    name_replicas,
    warn_on_chief,
)
from shoal.compat.sharding import is_shard, rows_of
from shoal.groups.calls import named
from shoal.groups.group import Group
from shoal.groups.messages import all_gather_json
from shoal.sharding.initialising import all_tensors, initial_values
from shoal.sharding.weight_files import Stored, Weights, paths_and_new_parts, read_headers
from shoal.sharding.weight_names import listed, match, tensors_of
from shoal.tensors.digests import digest

_LOADING = named("loading `weights=`")


def require_values(model: nn.Module) -> None:
    """For a model that has no `weights=`: raise if any part of it is on the meta device."""
    if empty := [f"`{name}`" for name, tensor in tensors_of(model).items() if tensor.is_meta]:
        raise ShoalError(
            f"The model has no weights: {listed(empty, 3)} lie on the meta device. Say where they "
            "are stored, as in `distribute(model, shard=True, weights='model.safetensors')`, or "
            "build the model outside `torch.device('meta')`."
        )


class Loading:
    """A model on its way to the files' weights. Every member of `group` takes both steps.

    If the files are absent, damaged or do not fit on any member, all raise `CheckpointError`, and
    the model is as it was. Otherwise what the files do not hold now has its values, on `device`.
    The model's tensors stay the same objects, so ties and optimizers hold.
    """

    def __init__(
        self, group: Group, model: nn.Module, weights: Weights, device: torch.device
    ) -> None:
        self._group, self._model, self._device = group, model, device
        paths, new = paths_and_new_parts(weights)
        if any(map(is_lazy, tensors_of(model).values())):
            raise ValueError("`weights=` needs the sizes of the lazy layers. Call the model first.")
        where = ", ".join(map(str, paths))
        with self._failing_together():
            self._match = match(model, read_headers(paths), new)
            if self._match.misfits:
                heading = f"The weights in {where} do not fit this {type(model).__name__}:"
                repair = (
                    "Build the model from the configuration that was saved with them. If a part is "
                    "new, as a head may be, list it too: `weights=[path, model.head]`."
                )
                lines = [f"  {misfit}" for misfit in self._match.misfits]
                raise CheckpointError("\n".join([heading, *lines, repair]))
            self._require_equal_ties()
            facts = self._facts()
            values = initial_values(model, loaded=self._match.sources)
        self._require_same(facts)
        for remark in self._match.remarks:
            warn_on_chief(f"Loading {where}: {remark}", group.rank)
        self._place_the_rest(values)

    @torch.no_grad()
    def finish(self) -> None:
        """Allocate what is still on the meta device, and read this replica's part of it all."""
        tensors = tensors_of(self._model)
        with self._failing_together():
            for name, (source, *_) in self._match.sources.items():
                tensor = tensors[name]
                if tensor.is_meta:
                    compat.become(tensor, torch.empty_like(tensor, device=self._device))
                _fill(tensor, source)
            for path, source in self._match.extra_state.items():
                state = source.read(slice(None)).reshape(source.shape).clone()
                self._model.get_submodule(path).set_extra_state(state)

    def _place_the_rest(self, values: dict[str, Tensor]) -> None:
        tensors = all_tensors(self._model)
        for name, value in values.items():
            compat.become(tensors[name], value.to(self._device, tensors[name].dtype))
        if any(tensor.is_meta for tensor in tensors.values()):  # So the user could not move it.
            for tensor in tensors_of(self._model).values():
                if not tensor.is_meta and tensor.device.type != self._device.type:
                    compat.become(tensor, tensor.detach().to(self._device))

    def _require_equal_ties(self) -> None:
        """One of two different values would be lost. Members divide the comparing."""
        for first, *others in self._match.sources.values():
            mine = first.blocks()[self._group.rank :: self._group.size]
            for other in others:
                if any(digest(first.read(rows)) != digest(other.read(rows)) for rows in mine):
                    raise CheckpointError(
                        f"`{first.key}` and `{other.key}` differ in the files, but the model ties "
                        "them. Build it with the two apart, as `tie_word_embeddings=False` does."
                    )

    def _facts(self) -> dict[str, str]:
        """With a sample of each tensor: hosts may have different files under one path."""
        return {
            f"`{name}`": f"{source.dtype} {source.shape} starting {_sample(source)}"
            for name, (source, *_) in self._match.sources.items()
        }

    def _require_same(self, facts: dict[str, str]) -> None:
        if len(set(all_gather_json(self._group, _LOADING, digest(facts)))) > 1:
            difference = first_difference(all_gather_json(self._group, _LOADING, facts))
            raise MismatchError(
                f"Replicas were given different weights: {difference or 'they differ in order'}. "
                "Give every replica the same model and the same files."
            )

    @contextmanager
    def _failing_together(self) -> Iterator[None]:
        """One host may lack a file, and the others must not be left waiting for it."""
        failure = None
        try:
            yield
        except CheckpointError as error:
            failure = str(error)
        except OSError as error:
            failure = f"The weights cannot be read: {error}."
        everyone = all_gather_json(self._group, _LOADING, failure)
        if first := next(filter(None, everyone), None):
            ranks = [rank for rank, theirs in enumerate(everyone) if theirs == first]
            is_shared = len(ranks) == len(everyone)
            raise CheckpointError(first if is_shared else f"On {name_replicas(ranks)}: {first}")


def _sample(source: Stored) -> list[float]:
    values: list[float] = [] if 0 in source.shape else source.read(slice(1)).flatten()[:3].tolist()
    return values


def _fill(tensor: Any, source: Stored) -> None:
    rows, held = slice(0, None), tensor
    if is_shard(tensor):
        rows, held = rows_of(tensor), tensor.to_local()
    held = torch.atleast_1d(held)
    for block in source.blocks(rows):
        held[block.start - rows.start : block.stop - rows.start].copy_(source.read(block))
