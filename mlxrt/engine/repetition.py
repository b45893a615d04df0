"""Notices a reply that has got stuck in a loop, and would run until the context is full."""

from collections.abc import Sequence

import numpy as np

REPEATED_TOKENS = 4096
LONGEST_PERIOD = 256
CHECK_EVERY = 128


def is_stuck(reply: Sequence[int]) -> bool:
    """Whether the reply's last `REPEATED_TOKENS` are one short stretch, over and over."""
    if len(reply) < REPEATED_TOKENS or len(reply) % CHECK_EVERY:
        return False
    recent = np.array(reply[-REPEATED_TOKENS:])
    periods = range(1, LONGEST_PERIOD + 1)
    return any(np.array_equal(recent[period:], recent[:-period]) for period in periods)
