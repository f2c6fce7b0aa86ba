"""Cuts audio into windows, and turns a window's words into timed segments. It runs no model."""
