"""Which tensor of the files is which of the model's, and what does not fit."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor, nn

from shoal import compat
from shoal.compat import pretrained
from shoal.sharding.weight_files import Stored


@dataclass
class Match:
    """The model's tensors go by their names in `tensors_of`."""

    sources: dict[str, list[Stored]] = field(default_factory=dict)  # Several, if they are tied.
    extra_state: dict[str, Stored] = field(default_factory=dict)  # By the module's path.
    misfits: list[str] = field(default_factory=list)  # Why the files cannot be loaded.
    remarks: list[str] = field(default_factory=list)  # What may be a mistake.


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


def listed(names: Iterable[str], limit: int = 6) -> str:
    every = list(names)
    rest = f" and {len(every) - limit} more" if len(every) > limit else ""
    return ", ".join(every[:limit]) + rest


def match(
    model: nn.Module, stored: Mapping[str, Stored], new: Sequence[nn.Module | Tensor]
) -> Match:
    """Pair the files' tensors with the model's. It reads no values and changes nothing.

    The `new` parts of the model take nothing from the files, whatever those hold in their place.
    """
    tensors = tensors_of(model)
    names = {id(tensor): name for name, tensor in tensors.items()}
    state = model.state_dict(keep_vars=True)
    spelling = _Spelling(model, state)
    available = spelling.rename(stored)
    new_paths = _paths_of(new, model)
    replaced = tuple(f"{each}." for path in new_paths for each in spelling.of(path))
    available = {k: v for k, v in available.items() if not f"{k}.".startswith(replaced)}
    result, keys_of = Match(), dict[str, list[str]]()
    for key, value in state.items():
        source = next((available[each] for each in spelling.of(key) if each in available), None)
        if (name := names.get(id(value))) is not None:
            keys_of.setdefault(name, []).append(key)
            if source and source not in result.sources.setdefault(name, []):
                result.sources[name].append(source)
        elif source and compat.is_extra_state(key):
            result.extra_state[key.rpartition(".")[0]] = source

    if unlike := [
        f"`{source.key}` is {difference}"
        for name, sources in result.sources.items()
        for source in sources
        if (difference := _difference(source, tensors[name]))
    ]:
        result.misfits.append(f"{listed(unlike)}.")
    absent = {
        name: tensors[name]
        for name, keys in keys_of.items()
        if not result.sources.get(name)
        and not any(map(spelling.may_be_absent, keys))
        and not all(f"{compat.plain_key(key)}.".startswith(replaced) for key in keys)
    }
    _judge_absent(result, absent, spelling, tensors)
    used = {each for sources in result.sources.values() for each in sources}
    used |= set(result.extra_state.values())
    fleeting = {name.rpartition(".")[2] for name in tensors if name not in keys_of}
    spare = {
        key: source
        for key, source in available.items()
        # Older versions of a model often stored a buffer that is now computed.
        if source not in used and key.rpartition(".")[2] not in fleeting
    }
    _judge_spare(result, spare, spelling)
    if not used and not result.misfits:
        result.misfits.append("The files hold none of the model's tensors.")
    return result


def _paths_of(parts: Sequence[nn.Module | Tensor], model: nn.Module) -> list[str]:
    kinds = model.named_modules, model.named_parameters, model.named_buffers
    named = [pair for kind in kinds for pair in kind(remove_duplicate=False)] if parts else []
    paths = [[path for path, each in named if each is part and path] for part in parts]
    if not all(paths):
        raise ValueError("`weights=` lists a module or a tensor that is no part of this model.")
    return [path for each in paths for path in each]


def _difference(source: Stored, tensor: Tensor) -> str | None:
    if source.shape != tuple(tensor.shape):
        return f"{source.shape} in the files and {tuple(tensor.shape)} in the model"
    # Precisions are cast. Integers in the place of fractions are quantised, and need their scales.
    kinds = source.dtype.startswith(("F", "BF")), source.dtype.startswith("C")
    wanted = tensor.is_floating_point(), tensor.is_complex()
    if isinstance(tensor, nn.Parameter) and kinds != wanted:
        return f"{source.dtype} in the files and {tensor.dtype} in the model"
    return None


def _judge_absent(
    result: Match,
    absent: Mapping[str, Tensor],
    spelling: "_Spelling",
    tensors: Mapping[str, Tensor],
) -> None:
    """In a model on the meta device, a layer with only real values was given them on purpose."""
    if on_meta := {name.rpartition(".")[0] for name, tensor in tensors.items() if tensor.is_meta}:
        absent = {name: each for name, each in absent.items() if name.rpartition(".")[0] in on_meta}
    if absent:
        text = f"The files lack {_with_shapes(absent)}."
        if spelling.is_pretrained and any(map(spelling.should_be_tied, absent)):
            text += " If the weights should be tied, call `model.tie_weights()` first."
        result.misfits.append(text)


def _judge_spare(result: Match, spare: Mapping[str, Stored], spelling: "_Spelling") -> None:
    """Hugging Face's files often hold a head for another task, so that alone is no misfit."""
    spare = {key: source for key, source in spare.items() if not spelling.may_be_spare(key)}
    if not spare:
        return
    text = f"The model has no place for {_with_shapes({s.key: s for s in spare.values()})}"
    if spelling.is_pretrained and pretrained.needs_conversion(spelling.inner, spare):
        result.misfits.append(
            f"{text}. `from_pretrained` would merge or split these as it loads. Do that once, and "
            "load what `save_pretrained(folder, save_original_format=False)` then writes."
        )
    elif spelling.is_pretrained and all(map(spelling.is_of_another_part, spare)):
        result.remarks.append(f"{text}, which are left out.")
    else:
        result.misfits.append(f"{text}.")


def _with_shapes(tensors: Mapping[str, Tensor | Stored]) -> str:
    return listed(f"`{name}` {tuple(tensor.shape)}" for name, tensor in tensors.items())


class _Spelling:
    """The keys under which files may hold the entries of a model's state dict.

    Files are often of an `inner` model, which has since been wrapped, adapted or given a head.
    """

    def __init__(self, model: nn.Module, keys: Iterable[str]) -> None:
        path, self.inner = pretrained.inner_model(model)
        self.is_pretrained = pretrained.is_pretrained(self.inner)
        self._path = compat.plain_key(f"{path}.") if path else ""
        self._prefix = f"{self.inner.base_model_prefix}." if self.is_pretrained else ""
        self._adapters = list(pretrained.adapter_configs(model))
        self._adapter_paths = tuple(f"{path}." for path in pretrained.adapter_parts(model))
        self._adapter_paths = tuple(map(compat.plain_key, self._adapter_paths))
        self._keys = {compat.plain_key(key) for key in keys}
        self._inner_keys = {self._within(key) for key in self._keys}
        self._modules = {
            self._within(f"{compat.plain_key(path)}."): module
            for path, module in model.named_modules(remove_duplicate=False)
        }

    def of(self, key: str) -> list[str]:
        """The best first."""
        key = compat.plain_key(key)
        spellings = [key]
        if len(self._adapters) == 1:
            spellings.append(pretrained.as_in_adapter_file(key, self._adapters[0]))
        if key.startswith(self._path):
            inner = self._within(key)
            spellings.append(inner)
            # Files of a base model lack the prefix that it has under a head, and the reverse.
            others = (inner.removeprefix(self._prefix), self._prefix + inner)
            spellings += [other for other in others if other not in self._inner_keys]
        return spellings

    def rename(self, stored: Mapping[str, Stored]) -> dict[str, Stored]:
        """The files' tensors, under the names that today's version of the model gives them."""
        plain = {compat.plain_key(key): source for key, source in stored.items()}
        if not self.is_pretrained or plain.keys() <= self._keys:
            return plain
        known = {spelling for key in self._keys for spelling in self.of(key)}
        renamed = pretrained.renamed(self.inner, plain)
        return {
            key if key in known and renamed[key] not in known else renamed[key]: source
            for key, source in plain.items()
        }

    def may_be_absent(self, key: str) -> bool:
        key = compat.plain_key(key)
        patterns = pretrained.optional_keys(self.inner)
        is_optional = any(re.search(pattern, self._within(key)) for pattern in patterns)
        return is_optional or f"{key}.".startswith(self._adapter_paths)

    def may_be_spare(self, key: str) -> bool:
        return any(re.search(pattern, key) for pattern in pretrained.ignored_keys(self.inner))

    def should_be_tied(self, key: str) -> bool:
        return self._within(compat.plain_key(key)) in pretrained.tied_keys(self.inner)

    def is_of_another_part(self, key: str) -> bool:
        """False for one more layer of a stack, and for one more tensor of a layer."""
        for spelling in (key, key.removeprefix(self._prefix), self._prefix + key):
            parts = spelling.split(".")
            for depth in range(len(parts) - 1, 0, -1):
                if (module := self._modules.get(".".join(parts[:depth]) + ".")) is not None:
                    is_layer = next(module.parameters(recurse=False), None) is not None
                    if is_layer or parts[depth].isdigit():
                        return False
                    break
        return True

    def _within(self, key: str) -> str:
        """The key that the inner model had for this, before it was wrapped."""
        return pretrained.without_wrappers(key.removeprefix(self._path))
