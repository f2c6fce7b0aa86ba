"""`streamproc transcribe`."""
