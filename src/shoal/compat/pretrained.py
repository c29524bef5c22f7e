"""What models of Transformers and PEFT say about their weights. Plain models import neither."""

import importlib
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

_WRAPPERS = re.compile(r"\.(base_layer|original_module|token_adapter|modules_to_save\.[^.]+)(?=\.)")


def is_pretrained(module: nn.Module) -> bool:
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return isinstance(module, kind)


def inner_model(model: nn.Module) -> tuple[str, nn.Module]:
    """The one Transformers model in `model`, or else the one that PEFT wraps, with its path."""
    modules = dict(model.named_modules())
    outermost: dict[str, nn.Module] = {}
    for path, module in modules.items():
        if is_pretrained(module) and not any(not o or path.startswith(f"{o}.") for o in outermost):
            outermost[path] = module
    if len(outermost) == 1:
        return outermost.popitem()
    base = getattr(model, "get_base_model", lambda: model)()
    return next((item for item in modules.items() if item[1] is base), ("", model))


# ---- Transformers ----


def optional_keys(model: nn.Module) -> Iterable[str]:
    """Patterns of the keys that files need not hold."""
    return getattr(model, "_keys_to_ignore_on_load_missing", None) or ()


def ignored_keys(model: nn.Module) -> Iterable[str]:
    """Patterns of the keys that files may hold to no purpose."""
    return getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()


def tied_keys(model: nn.Module) -> Iterable[str]:
    return getattr(model, "all_tied_weights_keys", None) or ()


def initialiser(model: nn.Module) -> Callable[[nn.Module], object]:
    """What `from_pretrained` calls on each module for the tensors that its files lack."""
    return model._init_weights  # type: ignore[return-value]


def renamed(model: nn.Module, keys: Iterable[str]) -> dict[str, str]:
    """What `from_pretrained` calls each key of a file: `LayerNorm.gamma` is now `.weight`."""
    rules, names = _rules(model, "WeightRenaming"), {key: key for key in keys}
    for key in names:
        for rule in rules:
            names[key], _ = rule.rename_source_key(names[key])
    return names


def needs_conversion(model: nn.Module, keys: Iterable[str]) -> bool:
    """Whether `from_pretrained` would do more than rename any of these, such as stack experts."""
    rules = _rules(model, "WeightConverter")
    return any(rule.rename_source_key(key)[1] is not None for key in keys for rule in rules)


def _rules(model: nn.Module, kind: str) -> list[Any]:
    mapping = importlib.import_module("transformers.conversion_mapping")
    loading = importlib.import_module("transformers.core_model_loading")
    rules = mapping.get_model_conversion_mapping(model)
    return [rule for rule in rules if isinstance(rule, getattr(loading, kind))]


# ---- PEFT ----


def adapter_configs(model: nn.Module) -> dict[str, Any]:
    """Each adapter's configuration, by the adapter's name."""
    found = (vars(module).get("peft_config") or {} for module in model.modules())
    return {name: config for configs in found for name, config in configs.items()}


def adapter_parts(model: nn.Module) -> dict[str, tuple[str, str]]:
    """For the path of each part that an adapter added: its layer's path, and the adapter's name."""
    kind = getattr(sys.modules.get("peft.tuners.tuners_utils"), "BaseTunerLayer", ())
    layers: dict[str, Any] = {p: m for p, m in model.named_modules() if isinstance(m, kind)}
    return {
        f"{path}.{part}.{adapter}": (path, adapter)
        for path, layer in layers.items()
        for part in layer.adapter_layer_names
        for adapter in getattr(layer, part, ())
    }


def without_wrappers(key: str) -> str:
    """`attn.base_layer.weight` was `attn.weight` before PEFT wrapped the layer."""
    return _WRAPPERS.sub("", key)


def as_in_adapter_file(key: str, adapter: str) -> str:
    """PEFT's `save_pretrained` leaves out the adapter's name."""
    return re.sub(rf"(\.modules_to_save)?\.{re.escape(adapter)}(?=\.|$)", "", key)


def reset_adapter(layer: Any, adapter: str, config: Any) -> None:
    """Draw a LoRA adapter's first values. Raises for those that depend on the base's weights."""
    how = getattr(config, "init_lora_weights", None)
    if how is None or how not in (True, False, "gaussian"):
        raise ValueError("only LoRA with a random start can be drawn without the base's weights")
    if how is False:  # They keep the values that `nn.Linear` gives them.
        for part in (layer.lora_A, layer.lora_B):
            part[adapter].reset_parameters()
    layer.reset_lora_parameters(adapter, how)
