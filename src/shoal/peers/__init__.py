"""One-sided traffic, which needs no call by the other side: the peer store and parameter server."""
