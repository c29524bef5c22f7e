"""What every layer needs and none owns: errors, nested containers, digests, torch's internals."""
