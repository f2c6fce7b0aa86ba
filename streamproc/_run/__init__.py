"""The ways to run an engine: as a server, as a server started from code, and inside a client."""
