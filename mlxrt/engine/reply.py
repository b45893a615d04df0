"""A released import path, which programs and pickles may name."""

from mlxrt.api.reply import Chunk, Reply, Timing, TokenLogprob, Usage

__all__ = ["Chunk", "Reply", "Timing", "TokenLogprob", "Usage"]
