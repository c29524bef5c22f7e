"""What every layer needs and none owns: errors, nested containers, the environment."""
