"""One stream of the handler: its options, its frames and its state."""
