"""Serving overhead: streamproc and its peers in turns. Run `python -m benchmarks.serving --help`."""
