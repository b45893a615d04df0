"""A prompt that is ready for the model."""

from dataclasses import dataclass, field

from mlxrt.text.formats.families import Layout
from mlxrt.text.formats.frame import build_frame
from mlxrt.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class Prompt:
    """`boundaries` are the token offsets, ascending, at which later prompts tend to branch off."""

    tokens: list[int]
    boundaries: tuple[int, ...] = ()
    images: tuple[object, ...] = ()
    layout: Layout = field(default_factory=Layout, repr=False)
    vocabulary: Vocabulary | None = field(default=None, repr=False, compare=False)
    end_tokens: frozenset[int] = frozenset()  # all of them, once it is a request's

    def frame(self, constrained: bool) -> str | None:
        """Lark for the whole reply, if it needs any. `@answer` is the user's grammar."""
        return build_frame(self.layout, self.vocabulary, constrained) if self.vocabulary else None
