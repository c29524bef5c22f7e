"""Values for the meta tensors that files do not hold, such as rotary tables and new adapters.

They come from the model's own initialisers, which run on a copy whose other tensors are all on the
meta device. So the model is untouched, and its size does not matter.
"""

import copy
from collections.abc import Callable, Container, Iterator, Mapping
from functools import partial
from operator import attrgetter, methodcaller

import torch
from torch import Tensor, nn

from shoal.base.errors import CheckpointError
from shoal.compat import pretrained
from shoal.sharding.weight_names import listed, tensors_of
from shoal.state.streams import Streams
from shoal.tensors.devices import on_the_host

Initialiser = Callable[[nn.Module], object]


def all_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters, buffers, and tensors that are plain attributes, such as `self.mask = ...`."""
    tensors = tensors_of(model)
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            # Torch's older weight and spectral norms compute theirs again at each call.
            is_derived = hasattr(module, f"{name}_orig") or hasattr(module, f"{name}_v")
            if isinstance(value, Tensor) and not is_derived:
                tensors[f"{path}.{name}".lstrip(".")] = value
    unique = {id(tensor): (name, tensor) for name, tensor in reversed(tensors.items())}
    return {name: tensor for name, tensor in tensors.items() if unique[id(tensor)][0] == name}


def initial_values(model: nn.Module, loaded: Container[str]) -> dict[str, Tensor]:
    """A value on the CPU for each meta tensor that is not `loaded`. Raises `CheckpointError`."""
    wanted = {n: t for n, t in all_tensors(model).items() if t.is_meta and n not in loaded}
    adapters, configs = pretrained.adapter_parts(model), pretrained.adapter_configs(model)
    values: dict[str, Tensor] = {}
    failures: dict[str, str] = {}

    def attempt(path: str, initialiser: Initialiser, names: list[str]) -> None:
        inside = {name.removeprefix(f"{path}."): name for name in names if name not in values}
        if not inside:
            return
        try:
            written = _written_by(initialiser, model.get_submodule(path), list(inside))
        except Exception as error:  # The next initialiser may do better.
            failures.update(dict.fromkeys(inside.values(), f"{type(error).__name__}: {error}"))
        else:
            values.update({inside[name]: value for name, value in written.items()})

    # Tensors with the same initialisers go together, so that each runs once for them all.
    of_adapters: dict[tuple[str, str], list[str]] = {}
    of_modules: dict[str, list[str]] = {}
    for name in wanted:
        if part := next((each for each in (name, *_ancestors(name)) if each in adapters), None):
            of_adapters.setdefault(adapters[part], []).append(name)
        else:
            of_modules.setdefault(name.rpartition(".")[0], []).append(name)
    for (path, adapter), names in of_adapters.items():
        config = configs.get(adapter)
        attempt(path, partial(pretrained.reset_adapter, adapter=adapter, config=config), names)
    for names in of_modules.values():
        for path in _ancestors(names[0]):
            for initialiser in _initialisers(model, path):
                attempt(path, initialiser, names)

    if left := [name for name in wanted if name not in values]:
        raise CheckpointError(_explain(left, failures))
    return values


def _ancestors(name: str) -> Iterator[str]:
    """The paths of the modules above this, the nearest first."""
    while name:
        name = name.rpartition(".")[0]
        yield name


def _initialisers(model: nn.Module, path: str) -> Iterator[Initialiser]:
    above = map(model.get_submodule, (path, *_ancestors(path)))
    if (owner := next(filter(pretrained.is_pretrained, above), None)) is not None:
        yield pretrained.initialiser(owner)
    if hasattr(type(model.get_submodule(path)), "reset_parameters"):
        yield methodcaller("reset_parameters")


def _written_by(initialiser: Initialiser, module: nn.Module, names: list[str]) -> dict[str, Tensor]:
    """Those of the tensors that it fills in full: they end the same from zeros as from ones."""
    with Streams.of_torch().set_aside():
        from_zeros = _run_on_copy(initialiser, module, names, 0)
    from_ones = _run_on_copy(initialiser, module, names, 1)
    return {
        name: value
        for name, value in from_ones.items()
        if not value.is_meta
        and value.shape == attrgetter(name)(module).shape
        and torch.equal(value, from_zeros[name])
    }


@torch.no_grad()
def _run_on_copy(
    initialiser: Initialiser, module: nn.Module, names: list[str], fill: int
) -> dict[str, Tensor]:
    def stand_in(tensor: Tensor, device: str) -> Tensor:
        value = torch.full(tensor.shape, fill, dtype=tensor.dtype, device=device)
        is_parameter = isinstance(tensor, nn.Parameter)
        return nn.Parameter(value, tensor.requires_grad) if is_parameter else value

    memo = {id(tensor): stand_in(tensor, "meta") for tensor in all_tensors(module).values()}
    memo |= {id(t): stand_in(t, "cpu") for t in (attrgetter(name)(module) for name in names)}
    twin = copy.deepcopy(module, memo)
    with on_the_host():
        initialiser(twin)
    return {name: attrgetter(name)(twin).detach() for name in names}


def _explain(names: list[str], failures: Mapping[str, str]) -> str:
    reason = next((f" ({failures[name]})" for name in names if name in failures), "")
    return (
        f"Nothing gives values to {listed(f'`{name}`' for name in names)}: they are on the meta "
        f"device, the files do not hold them, and no module's initialiser fills them{reason}. "
        "Give them real values first, as with `device='cpu'` where they are made, or fill them in "
        "their module's `reset_parameters()`."
    )
