"""Attention functions that treat each row by itself, in ways that a trial cannot follow.

Transformers packs a padded batch into one sequence for flash attention, and `flex_attention` runs
through the compiler. In a trial each is replaced by a few operators that mix all axes but the
first. So a module that calls one can be row-wise only if its rows are that function's batch.

Transformers also takes short cuts by the whole batch, as to leave out a mask that would hide
nothing. Either way a row gets the same result, so a trial takes the plain way.
"""

import sys
from typing import Any, final

import torch
from torch import Tensor

from shoal import compat
from shoal.compat import shortcuts
from shoal.state.sandbox import Sandbox
from shoal.whole.arguments import FLEX
from shoal.whole.trial.recorder import is_called_through
from shoal.whole.trial.refusals import refuse

FLASH, FLASH_FUNCTION = "transformers.modeling_flash_attention_utils", "_flash_attention_forward"


@final
class Attention:
    """The stand-ins for one trial."""

    def __init__(self) -> None:
        self.rows = 0  # Of the run that is under way.
        self.has_dropout = False
        self.calls_flex = False  # In its own `forward`, and not only in a child's.
        self.documents: list[Tensor] = []  # The arguments that mark them, in a packed row.
        self._has_positions_by_row = False

    def put_into(self, sandbox: Sandbox) -> None:
        # With gradients the layers are tried one by one, as their activations take much memory.
        tests = () if torch.is_grad_enabled() else shortcuts.MASK_TESTS
        for module, name, stand_in in (
            *((shortcuts.MASKS, name, lambda *_, **__: False) for name in tests),
            (shortcuts.EXPERTS, shortcuts.WEIGHTED_SUM, shortcuts.weighted_sum),
            (FLASH, FLASH_FUNCTION, self.flash),
            (FLEX, "flex_attention", self._flex),
            (FLEX, "create_block_mask", _create_block_mask),
        ):
            scope: dict[str, Any] = getattr(sys.modules.get(module), "__dict__", {})
            if getattr(scope.get(name), "__globals__", None) is scope:  # Not someone's patch.
                sandbox.put(scope[name], stand_in)

    def flash(
        self,
        query_states: Tensor,
        key_states: Tensor,
        value_states: Tensor,
        attention_mask: Tensor | None,
        query_length: int,
        is_causal: bool,
        dropout: float = 0.0,
        position_ids: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        offsets = [options.get(f"cu_seq_lens_{side}") for side in "qk"]
        marks = [each for each in (position_ids, *offsets) if each is not None]
        if self.documents and attention_mask is None and len(query_states) == 1:
            has_offsets = all(options.get(f"max_length_{side}") is not None for side in "qk")
            is_marked = position_ids is not None or (has_offsets and len(marks) == 2)
            if is_marked and {*map(id, marks)} <= {*map(id, self.documents)}:
                # It keeps documents apart, which is as if each token were a row by itself.
                self.has_dropout |= dropout > 0
                states = query_states, key_states, value_states
                return (
                    _mixed(*(each.transpose(0, 1) for each in states)).transpose(0, 1).contiguous()
                )
        if any(options.get(name) is not None for name in ("cu_seq_lens_k", "block_table")):
            raise refuse("gives flash attention offsets into the whole batch")
        if attention_mask is None and position_ids is not None:
            self._has_positions_by_row |= len(position_ids) > 1
            # Only in a batch of one row do positions that start again mean several documents.
            if len(query_states) == 1 and (self._has_positions_by_row or _restarts(position_ids)):
                raise refuse("may hold several documents in a row")
        self.has_dropout |= dropout > 0
        return _mixed(query_states, key_states, value_states, attention_mask).contiguous()

    def _flex(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        score_mod: Any = None,
        block_mask: Any = None,
        scale: float | None = None,
        enable_gqa: bool = False,
        return_lse: bool = False,
        kernel_options: Any = None,
        return_aux: Any = None,
    ) -> Tensor:
        self.calls_flex |= not is_called_through("torch.nn.modules.module")
        if return_lse or return_aux is not None:
            raise refuse("asks flex attention for its statistics")
        # For the head, the query and the key. What the functions make of it joins the result.
        index, terms = torch.zeros(1, dtype=torch.int32, device=query.device), []
        try:
            if score_mod is not None:
                terms.append(score_mod(query.new_zeros(1), _Row(index), index, index, index))
            if block_mask is not None and vars(block_mask):
                terms.append(block_mask.mask_mod(_Row(index), index, index, index).int())
                is_cut_right = len(block_mask.kv_indices) == 1
            else:  # An argument will be cut to this replica's rows.
                is_cut_right = block_mask is None or len(query) == self.rows
        except Exception:
            is_cut_right = False
        if not is_cut_right:
            raise refuse("gives flex attention a mask or a score that goes by the row's number")
        return _mixed(query, key, value, *(term.reshape(1, -1).clamp(0, 0) for term in terms))


def given_mask(kind: type) -> Any:
    """Stands for a `BlockMask` among the arguments. It has no attributes to read."""
    return object.__new__(kind)


def _create_block_mask(mask_mod: Any, B: int | None, *_: Any, **__: Any) -> Any:
    mask = given_mask(sys.modules[FLEX].BlockMask)
    vars(mask).update(mask_mod=mask_mod, kv_indices=[None] * (1 if B is None else int(B)))
    return mask


@final
class _Row:
    """A row's number, which cannot be computed with. Torch's own masks ask it only for a device."""

    def __init__(self, like: Tensor) -> None:
        self.new_zeros, self.new_ones = like.new_zeros, like.new_ones


def _restarts(positions: Tensor) -> bool:
    with compat.tracing.without_modes(), compat.tracing.without_function_modes():
        return bool(positions.diff().ne(1).any())


def _mixed(query: Tensor, key: Tensor, value: Tensor, *others: Tensor | None) -> Tensor:
    """Shaped and laid out like attention's result, in which a row depends on all of that row."""
    result = query
    if query.shape[-1] != value.shape[-1]:
        result = query[..., :1].expand(*query.shape[:-1], value.shape[-1])
    for each in (query, key, value, *others):
        if each is not None:
            result = result + each.to(query.dtype).flatten(1).mean(1).view(-1, 1, 1, 1)
    return result
