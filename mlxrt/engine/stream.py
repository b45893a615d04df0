"""A released import path, which programs and pickles may name."""

from mlxrt.api.stream import Stream

__all__ = ["Stream"]
