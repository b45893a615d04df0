"""A released import path, which programs and pickles may name."""

from mlxrt.session import DecodeInput, Pending, Session

__all__ = ["DecodeInput", "Pending", "Session"]
