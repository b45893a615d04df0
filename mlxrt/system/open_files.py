"""Lets mlx-lm be imported under a low limit on open files."""

import resource

_MLX_LM_LIMITS = (2048, 4096)  # which it sets on import, and fails if it may not


def spare_mlx_lm() -> None:
    """Where those limits cannot be had, have that one call ask for what can."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard == resource.RLIM_INFINITY or hard >= _MLX_LM_LIMITS[1]:
        return
    set_limit = resource.setrlimit

    def within_hard_limit(kind: int, limits: tuple[int, int], /) -> None:
        if (kind, limits) == (resource.RLIMIT_NOFILE, _MLX_LM_LIMITS):
            resource.setrlimit = set_limit
            limits = (hard, hard)
        set_limit(kind, limits)

    resource.setrlimit = within_hard_limit
