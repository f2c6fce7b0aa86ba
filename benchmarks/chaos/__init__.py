"""Breaks real servers in many ways, and checks every result."""
