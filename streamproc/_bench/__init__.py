"""The load generator behind `streamproc bench`, and its built-in workloads."""
