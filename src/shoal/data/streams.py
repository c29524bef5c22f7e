"""Where `named_parts` used to be. It stays until the checkpointer imports it from its new home."""

from shoal.state.contents import named_parts as named_parts
