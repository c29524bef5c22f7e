"""Strategies: where the replicas live. They compose the layers below."""
