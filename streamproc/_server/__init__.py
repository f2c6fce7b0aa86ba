"""The running server: the engine around the router, the gateway in front of it, and the state store."""
