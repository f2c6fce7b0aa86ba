"""Detectors: transformers checkpoints, ONNX files and functions of the user's own."""
