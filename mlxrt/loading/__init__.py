"""Checkpoints and device set-up."""
