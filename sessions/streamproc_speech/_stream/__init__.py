"""One stream's options, state, snapshot and results."""
