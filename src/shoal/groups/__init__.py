"""The `Group` interface, and the transports that carry it."""
