"""Writing and reading a checkpoint's files, as specified in docs/checkpoint-formats.md."""
