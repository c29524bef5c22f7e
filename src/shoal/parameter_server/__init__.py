"""Parameter servers: the server, a worker's client, and the algorithm and variable that use it."""
