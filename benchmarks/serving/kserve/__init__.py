"""streamproc beside the real Triton, through Triton's own clients."""
