"""Starting a job's processes, relaying their output, and ending them."""
