"""Making a script draw the same on one process as on several.

Every process starts from one seed, so initial weights and shuffles are as random as ever, and the
same in every run. So are the draws of a distributed model, on CPUs and uncompiled. That is not
enough where a replica draws for its own rows from its own stream:

    in a dataset's `__getitem__`                 the streams are seeded from the item's index
    in a `forward`, a backward or dropout        draws are *flat*
    in a share's collation                       draws are flat
    in the body of a per-replica loop            draws are flat, but for a vector a row

A flat draw gives every element the same ordinary value, and uses up no stream.
"""

import random
import sys
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from types import FrameType
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Subset

from shoal import compat
from shoal.base.nests import tensors_in
from shoal.check.patching import wrap
from shoal.data import randomness
from shoal.data.progress import Pass
from shoal.data.shares import Shares
from shoal.per_replica.loss_weights import LossWeights
from shoal.state.streams import GENERATORS, Streams
from shoal.strategies.strategy import Strategy
from shoal.tensors.digests import digest
from shoal.whole import draws

Setting = Literal["shared", "model", "collation", "loop"]

# Code that draws alike on every replica even inside a per-replica loop: samplers, streams and the
# initial weights of a lazy or added layer.
_SHARED_MODULES = ("shoal.data.", "torch.nn.init")
_NOT_DRAWS = {"seed", "getstate", "setstate", "get_state", "set_state"}
_WITHOUT_REPEATS = {"permutation", "multivariate_normal", "dirichlet", "multinomial"}


class Chance:
    """Once installed, it is to be handed every random operation of torch's."""

    def __init__(self) -> None:
        self._rows: dict[Pass, tuple[range, int]] = {}  # Of each open pass: ours, and how many.
        self._seeded_classes: set[type] = set()
        self._is_in_item = False
        self._may_draw_apart = False  # Whether the script has prepared or compiled a model.
        self._vectors_drawn = 0  # Since the latest batch.

    def install(self) -> None:
        randomness.seed_all("check")
        torch.manual_seed(0)  # For every device.
        wrap(np.random, "default_rng", _default_rng)
        for name in set(random.__all__) - _NOT_DRAWS:
            if hasattr(random.Random, name):
                wrap(random, name, partial(self._draw_in_python, name))
        for name in set(np.random.__all__) - _NOT_DRAWS:
            if hasattr(np.random.RandomState, name):
                wrap(np.random, name, partial(self._draw_in_numpy, name))
        wrap(Strategy, "prepare", self._on_own_streams)
        wrap(torch, "compile", self._on_own_streams)
        wrap(draws, "as_one_process", self._on_equal_draws)
        wrap(DataLoader, "__init__", self._on_new_loader)
        wrap(LossWeights, "on_fetch", self._on_fetch)
        wrap(LossWeights, "on_pass_end", self._on_pass_end)

    @property
    def _models_draw_alike(self) -> bool:
        return not (self._may_draw_apart or self._rows or torch.cuda.is_initialized())

    def _on_own_streams(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._may_draw_apart = True
        return original(*args, **kwargs)

    def _on_equal_draws(self, original: Callable[..., Any], /, *args: Any) -> Any:
        """Where they would not come to `draw`, they cannot be made flat."""
        return original(*args) if self._models_draw_alike else nullcontext()

    def place(self) -> Setting:
        """Where the running code is, by the innermost function that settles it."""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            function, module = frame.f_code.co_name, frame.f_globals.get("__name__", "")
            if function == "forward" or (module == "torch.nn.functional" and "dropout" in function):
                return "model"
            if function == "collate_share":
                return "collation"
            if function == "_load_item" or module.startswith(_SHARED_MODULES):
                return "shared"
            frame = frame.f_back
        if compat.backward_id() != compat.NO_BACKWARD:
            return "model"  # Activation checkpointing must find what the forward did.
        return "loop" if self._rows else "shared"

    # ---- torch ----

    def draw(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        place = self.place()
        if place == "shared" or (place == "model" and self._models_draw_alike):
            return op(*args, **kwargs)
        schema = compat.dispatch.schema_of(op)
        name = schema.name.partition(".")[2].strip("_")
        given = schema.defaults | dict(zip(schema.arguments, args, strict=False)) | kwargs
        rates = {"dropout_p", "dropout", "p" if name == "native_dropout" else ""} & set(given)
        if rates:  # It is a fused kernel, of which dropout is only a part.
            args = [0.0 if k in rates else v for k, v in zip(schema.arguments, args, strict=False)]
            return op(*args, **{k: 0.0 if k in rates else v for k, v in kwargs.items()})
        if name.startswith("rrelu"):
            given["training"] = False
            return op(*[given[key] for key in schema.arguments[: len(args)]], **kwargs)
        with _streams_of(given).set_aside():
            result = op(*args, **kwargs)
        for tensor in tensors_in(result):
            vectors = self._by_row(name, tensor) if place == "loop" else None
            value = _flat(name, given, tensor) if vectors is None else vectors
            tensor.copy_(value) if isinstance(value, Tensor) else tensor.fill_(value)
        return result

    def _by_row(self, name: str, like: Tensor) -> Tensor | None:
        """A vector for each row, which follows from the row's place in the whole batch.

        A GAN's latent vectors must differ, or its BatchNorm would have only rounding to normalise.
        """
        ours, total = next(reversed(self._rows.values()))
        is_vectors = like.ndim > 1 and like.numel() == like.shape[0] * like.shape[1]
        if name not in ("rand", "randn") or not is_vectors or len(like) not in (len(ours), total):
            return None
        self._vectors_drawn += 1
        values = np.empty(like.shape[:2])
        for index, row in enumerate(ours if len(like) == len(ours) else range(total)):
            generator = np.random.default_rng([self._vectors_drawn, row])
            draw = generator.random if name == "rand" else generator.standard_normal
            values[index] = draw(like.shape[1])
        return torch.from_numpy(values).view(like.shape)

    def _on_fetch(
        self, original: Callable[..., None], weights: LossWeights, origin: Pass, shares: Shares
    ) -> None:
        parts = [int(part) for part in shares.parts]
        start = sum(parts[: weights.rank])
        self._rows.pop(origin, None)
        self._rows[origin] = range(start, start + parts[weights.rank]), sum(parts)
        self._vectors_drawn = 0
        original(weights, origin, shares)

    def _on_pass_end(
        self, original: Callable[..., None], weights: LossWeights, origin: Pass
    ) -> None:
        self._rows.pop(origin, None)
        original(weights, origin)

    # ---- Python and NumPy ----

    def _is_flat_on_host(self) -> bool:
        """A distributed model that draws from these is opened, and then all replicas draw alike."""
        place = self.place()
        return place in ("loop", "collation") or (place == "model" and bool(self._rows))

    def _draw_in_python(self, name: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        draw = getattr(random.Random(5), name) if self._is_flat_on_host() else original
        return draw(*args, **kwargs)

    def _draw_in_numpy(self, name: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_flat_on_host():
            return original(*args, **kwargs)
        if name == "shuffle":
            return None
        if name == "permutation":
            return np.arange(args[0]) if np.ndim(args[0]) == 0 else np.array(args[0])
        result = getattr(np.random.RandomState(0), name)(*args, **kwargs)
        may_repeat = name not in _WITHOUT_REPEATS and kwargs.get("replace", True)
        if isinstance(result, np.ndarray) and result.size and may_repeat:
            result[...] = result.flat[0]
        return result

    # ---- Datasets ----

    def _on_new_loader(
        self, original: Callable[..., None], loader: DataLoader[Any], *args: Any, **kwargs: Any
    ) -> None:
        original(loader, *args, **kwargs)
        if loader.num_workers:
            loader.multiprocessing_context = "fork"  # Other workers would be left to chance.
        dataset = loader.dataset
        while isinstance(dataset, Subset):
            dataset = dataset.dataset
        kind = type(dataset)
        is_users = not kind.__module__.startswith("shoal.") and not isinstance(dataset, Tensor)
        if (
            is_users
            and not isinstance(dataset, IterableDataset)
            and kind not in self._seeded_classes
        ):
            self._seeded_classes.add(kind)
            with suppress(TypeError, AttributeError):  # A list cannot be changed, nor does it draw.
                wrap(kind, "__getitem__", self._load_item)

    def _load_item(self, original: Callable[..., Any], dataset: Any, index: Any) -> Any:
        if self._is_in_item:
            return original(dataset, index)
        self._is_in_item, key = True, digest(int(index) if isinstance(index, np.integer) else index)
        try:
            with Streams.of_process().set_aside():
                randomness.seed_all("item", key)
                return original(dataset, index)
        finally:
            self._is_in_item = False


def _default_rng(original: Callable[..., Any], seed: Any = None) -> Any:
    return original(np.random.randint(1 << 62) if seed is None else seed)


def _streams_of(given: dict[str, Any]) -> Streams:
    generators = [given.get("generator") or torch.default_generator, *torch.cuda.default_generators]
    return Streams({str(i): GENERATORS[torch.Generator](each) for i, each in enumerate(generators)})


def _flat(name: str, given: dict[str, Any], like: Tensor) -> Tensor | float:
    """What a random operation gives in place of its draws. Dropout keeps all; noise is not 0."""
    value: Tensor | float
    match name:
        case "bernoulli":
            value = 1
        case "normal" | "normal_functional":
            value = given["mean"] + given["std"] / 2
        case "uniform":
            value = given["from"] * 0.4 + given["to"] * 0.6
        case "randint" | "randint_like":
            value = (given.get("low", 0) + given["high"]) // 2
        case "random":
            value = given.get("from", 0)
        case "randperm":
            value = torch.arange(len(like), device=like.device)
        case "multinomial":
            count = 1 if given["replacement"] else given["num_samples"]
            value = given["self"].topk(count).indices
        case "standard_gamma" | "poisson":
            value = given["self"] if name == "standard_gamma" else given["self"].round()
        case "sample_dirichlet":
            value = given["self"] / given["self"].sum(-1, keepdim=True)
        case _:
            value = 0.5 if like.is_floating_point() else 1
    return value
