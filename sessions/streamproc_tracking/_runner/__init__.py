"""The client side of `track` and of a site: runs one source through a session, and writes the results."""
