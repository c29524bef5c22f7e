"""Weights and optimizer state that exist once a host, whose replicas divide the update."""
