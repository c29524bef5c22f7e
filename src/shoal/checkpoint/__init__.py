"""Saving a job, and resuming it exactly: at any size, under any strategy, on any hosts."""
