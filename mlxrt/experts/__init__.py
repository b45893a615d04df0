"""Routed experts that stay in a checkpoint's files, and are read into a pool as they are used."""
