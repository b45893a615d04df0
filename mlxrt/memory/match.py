"""What a prompt has in common with a sequence that has KV, and when that is worth using."""

from dataclasses import dataclass

from mlxrt.memory.sequence import SequenceState

WORTH_REUSING = 32  # tokens that pay for a step's wait, a snapshot or a copy
STALE_TAIL = 8  # tokens that any finished sequence may lose by being moved rather than copied


@dataclass(frozen=True)
class Match:
    """`source` has `common` tokens in common with a prompt, and KV for the first `length`."""

    source: SequenceState
    common: int
    length: int

    @property
    def continues(self) -> bool:
        """Whether the prompt is a finished source's next turn, so that nobody will miss it."""
        source = self.source
        if source.is_session or not source.is_idle:
            return False
        # A client may have rewritten the last reply.
        if source.history_length is not None and self.common >= source.history_length:
            return True
        return len(source.tokens) - self.length <= STALE_TAIL


def least_useful(sequence: SequenceState) -> int:
    """The shortest match worth taking. A session may have KV of its own to lose."""
    return sequence.cache.length + WORTH_REUSING if sequence.is_session else 1
