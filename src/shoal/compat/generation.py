"""Which calls of Transformers' `generate` treat each prompt by itself, and how they pad results."""

import ast
import inspect
import re
import sys
import textwrap
from collections.abc import Hashable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

# Under these settings no prompt affects another's tokens. Those for sampling are idle without it.
_BY_PROMPT = """
    max_length max_new_tokens min_length min_new_tokens use_cache transformers_version
    num_beams num_return_sequences early_stopping length_penalty renormalize_logits
    repetition_penalty no_repeat_ngram_size bad_words_ids suppress_tokens begin_suppress_tokens
    bos_token_id eos_token_id pad_token_id decoder_start_token_id forced_bos_token_id
    forced_eos_token_id temperature top_k top_p min_p""".split()  # noqa: SIM905
_PREPARE = "prepare_inputs_for_generation"
_RENAMES = "transformers.utils.deprecation"  # Its decorator only gives arguments their new names.
_CALLS = rf"super|super\(\)\.{_PREPARE}|(?!self\.)\w+\.(get|pop|update|setdefault)"
_HARMLESS = """Assign Expr If IfExp Return Constant Dict keyword BoolOp And Or UnaryOp Not Compare
    Is IsNot Load Store"""  # Kinds of syntax that compute nothing from a tensor.


class Search(NamedTuple):
    """A greedy or beam search."""

    prompts: dict[str, Tensor]  # The arguments that have a row for each prompt.
    length: int  # Of a prompt, in elements.
    start: int  # The length of a text, before any token is added.
    limit: int  # Of a text's length.
    beams: int
    filler: int  # The token that follows a finished text.
    padding: Tensor  # Where the prompts have any. If none has, the model is given no mask.
    kind: Hashable  # What else decides the arguments of the model's `forward`.
    settings: str  # All but the prompts, for replicas to compare.


def has_stock_generate(model: nn.Module) -> bool:
    """Whether no method that `generate` is made of has been overridden, unless harmlessly."""
    mixin = getattr(sys.modules.get("transformers.generation.utils"), "GenerationMixin", ())
    if not isinstance(model, mixin) or hasattr(model, "_reorder_cache"):
        return False
    methods = {name: each for name, each in vars(mixin).items() if inspect.isfunction(each)}
    is_patched = methods.keys() & vars(model).keys() - {"generate"}
    own = {vars(each).get(_PREPARE) for each in type(model).__mro__} - {None, methods.pop(_PREPARE)}
    is_stock = not is_patched and all(getattr(type(model), k) is v for k, v in methods.items())
    return is_stock and all(map(_only_hands_on, own))


@cache
def _only_hands_on(method: Any) -> bool:
    """Whether its source only passes arguments on, and so cannot mix one prompt with another.

    It may branch, but not on a batch's values: a tensor of several rows raises in an `if`.
    """
    try:
        code = inspect.unwrap(method, stop=lambda f: f.__globals__["__name__"] != _RENAMES).__code__
        function: Any = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
    except (AttributeError, OSError, SyntaxError):
        return False

    def is_harmless(node: ast.AST) -> Any:
        match node:
            case ast.Name(name) | ast.Subscript(ast.Name(name), ast.Constant(str())):
                return name in (*code.co_varnames, "super")
            case ast.Call(callee):
                return re.fullmatch(_CALLS, ast.unparse(callee))
            case ast.Attribute(ctx=ast.Load()):
                return re.fullmatch(rf"{_CALLS}|self\.config(\.\w+)?", ast.unparse(node))
        return type(node).__name__ in _HARMLESS.split()

    return all(is_harmless(node) for each in function.body for node in ast.walk(each))


def read_search(model: Any, arguments: dict[str, Any]) -> Search | None:
    """None unless every argument of `generate` is known to leave the prompts independent."""
    configs = filter(None, [model.generation_config, arguments.get("generation_config")])
    settings = {k: v for c in configs for k, v in vars(c).items() if v is not None and k[0] != "_"}
    settings |= arguments | {"generation_config": None}
    settings = {k: v for k, v in settings.items() if v is not None}
    names = "inputs", model.main_input_name, "attention_mask", "token_type_ids"
    prompts = {name: settings.pop(name) for name in names if name in settings}
    if not (
        all(key in _BY_PROMPT or value is False for key, value in settings.items())
        and all(type(each) is Tensor and each.ndim > 1 for each in prompts.values())
        and len({*map(len, prompts.values())}) == 1
        and has_stock_generate(model)
    ):
        return None
    ends = torch.as_tensor(settings.get("eos_token_id", []), device="cpu").flatten().tolist()
    beams, pad = settings.get("num_beams", 1), settings.get("pad_token_id")
    # A beam search takes a `pad_token_id` of 0 for a missing one.
    filler = pad if pad is not None and (pad or beams == 1) else [*ends, 0][0]
    length = (lead := next(iter(prompts.values()))).shape[1:].numel()
    is_inferred = pad is not None and pad not in ends and not lead.is_floating_point()
    inferred = lead != pad if is_inferred else torch.ones(len(lead), device="cpu")
    mask = prompts.get("attention_mask", inferred)
    kind = beams, settings.get("use_cache"), *[(k, t.dtype, t.ndim) for k, t in prompts.items()]
    start, added = 1 if model.config.is_encoder_decoder else lead.shape[1], "max_new_tokens"
    limit = start + settings[added] if added in settings else settings.get("max_length", start + 20)
    text = repr({k: v.tolist() if type(v) is Tensor else v for k, v in sorted(settings.items())})
    return Search(prompts, length, start, limit, beams, int(filler), mask != 1, kind, text)
