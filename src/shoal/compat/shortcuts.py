"""Where Transformers looks at the whole batch, only to choose between two ways to one result."""

from torch import Tensor

MASKS = "transformers.masking_utils"
MASK_TESTS = "_ignore_causal_mask_sdpa", "_ignore_bidirectional_mask_sdpa"  # Each returns a bool.

# For a large batch, this sums its experts' results a chunk of tokens at a time.
EXPERTS, WEIGHTED_SUM = "transformers.integrations.moe", "_weighted_sum"


def weighted_sum(results: Tensor, weights: Tensor) -> Tensor:
    """The same, in one piece."""
    return results.mul(weights[..., None]).sum(1).to(results.dtype)
