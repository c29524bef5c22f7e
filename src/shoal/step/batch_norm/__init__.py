"""BatchNorm over the whole batch. `layer.py` chooses among three versions of its arithmetic."""
