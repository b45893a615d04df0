"""A released import path, which programs and pickles may name."""

from mlxrt.local.spans import Span

__all__ = ["Span"]
