"""Gateways that share a Postgres: `chaos` breaks them, and `cost` measures the store."""
