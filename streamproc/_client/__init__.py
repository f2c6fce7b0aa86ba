"""The SDK: one I/O-free session core, and the fronts around it."""
