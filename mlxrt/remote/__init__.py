"""Models in another process, behind the same `Loader` and `Backend`."""
