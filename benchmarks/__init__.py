"""Models that Shoal was not built around, timed through each way that users call it."""
