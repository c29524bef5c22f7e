"""Values that differ by replica, and the ways to combine them."""
