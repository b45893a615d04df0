"""Workloads, and the two sides that run them, for `mlxrt bench`."""
