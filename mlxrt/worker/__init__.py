"""A server's models in another process, behind the same `Loader` and `Backend`."""
