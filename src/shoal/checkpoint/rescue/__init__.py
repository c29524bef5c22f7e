"""Being ready, after every step, to save it if a replica dies."""
