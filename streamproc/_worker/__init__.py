"""A worker: one handler instance and the streams pinned to it."""
