"""Benchmarks of tracking: the detectors, the tracker, the whole handler, and cameras."""
