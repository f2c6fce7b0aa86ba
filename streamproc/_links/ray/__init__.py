"""Workers on a Ray cluster. Only `join` may be imported without Ray installed."""
