"""What a checkpoint's files hold, and how they are written and read. See docs/checkpoints.md."""
