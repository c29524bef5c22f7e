"""Where Transformers decides that attention can do without a mask."""

MODULE = "transformers.masking_utils"
SHORTCUTS = "_ignore_causal_mask_sdpa", "_ignore_bidirectional_mask_sdpa"  # Each returns a bool.
