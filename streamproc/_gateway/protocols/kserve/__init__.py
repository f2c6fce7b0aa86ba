"""KServe's v2 inference protocol, with Triton's extensions for sequences and binary tensors."""
