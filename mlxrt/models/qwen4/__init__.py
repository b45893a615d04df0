"""Qwen4: Qwen3.5's hybrid with several residual streams, sparse attention and an n-gram table."""
