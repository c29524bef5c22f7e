"""What a call of a model may leave out, and which of its modules can do so."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple, final

from torch import Tensor, nn

from shoal.compat.sharding import is_sharded
from shoal.whole.padding.batch import MASK, parameters_of

# For skipped positions. The last two show whether anything depends on those.
Filler = Literal["zeros", "noise", "nan"]


@dataclass
class Course:
    """What has happened in a call of the model since it first skipped any padding."""

    cut: set[tuple[nn.Module, bool]] = field(default_factory=set)  # With whether on the left.
    called: set[nn.Module] = field(default_factory=set)
    first_node: int = 0  # Of autograd's graph, by its number.


@dataclass(frozen=True)
class Skipping:
    """What a call of the model may leave out."""

    padding: bool = False
    logits: bool = False
    is_all_dropped: bool = False  # Whether nothing but the loss outlives the call.
    needed: tuple[Tensor, ...] = ()  # Positions to compute, even if their mask hides them.
    filler: Filler = "zeros"
    course: Course = field(default_factory=Course)  # For the call to fill in.


class _Parts(NamedTuple):
    heads: set[nn.Module]  # Plain linear layers, with a result for each entry of an embedding.
    masked: set[nn.Module]  # They take an attention mask.
    with_head: set[nn.Module]  # They hold one of those.
    with_masked: set[nn.Module]
    is_sharded: bool


@final
class Padding:
    """One model's. A trainer may set `skipping` for a call, unless that `is_asked` for anyway."""

    def __init__(self, model: nn.Module, is_asked: bool) -> None:
        self.is_asked = is_asked
        self.skipping = Skipping(is_asked, is_asked)
        self.in_backward = self.skipping  # A checkpoint's second run must go as its first did.
        self.reasons: dict[str, str] = {}  # Why modules compute their padding after all.
        self.model = model

    def forget_layers(self) -> None:
        vars(self).pop("parts", None)

    @cached_property
    def parts(self) -> _Parts:
        modules = list(self.model.modules())
        words = {each.num_embeddings for each in modules if isinstance(each, nn.Embedding)}
        linear: list[Any] = [each for each in modules if type(each) is nn.Linear]
        heads = {x for x in linear if x.out_features in words and x.out_features > x.in_features}
        masked = set(filter(_takes_mask, modules))
        with_head, with_masked = (
            {each for each in modules if not found.isdisjoint([*each.modules()][1:])}
            for found in (heads, masked)
        )
        is_split = any(map(is_sharded, self.model.parameters()))
        return _Parts(heads, masked, with_head, with_masked, is_split)

    def explain(self) -> str:
        return "".join(f"\nPadding is computed, as {n} {why}." for n, why in self.reasons.items())


def _takes_mask(module: nn.Module) -> bool:
    return any(name.endswith(MASK) for name in parameters_of(type(module).forward))
