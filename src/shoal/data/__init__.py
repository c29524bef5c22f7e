"""Splitting batches among replicas, and remembering what each replica's part counts for."""
