"""Checks and measures the built-in handlers on a GPU. `build_kit` packs this for an offline machine."""
