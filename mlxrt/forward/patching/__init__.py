"""Hooks on a shadow of mlx-lm's model, and the stand-ins that it gets for caches."""
