"""The processes of one host. The files with `worker` in their names run inside them."""
