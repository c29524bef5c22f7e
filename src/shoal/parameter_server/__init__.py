"""Parameter servers: the server, a worker's client, and the algorithm that ties them."""
