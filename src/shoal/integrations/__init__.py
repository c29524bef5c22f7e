"""Shoal under other libraries' trainers. Each module needs the extra of its name."""
