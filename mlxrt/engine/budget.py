"""A released import path, which programs and pickles may name."""

from mlxrt.memory.budget import MemoryBudget

__all__ = ["MemoryBudget"]
