"""A run of tokens whose embeddings come from elsewhere, such as an image."""

from typing import Protocol

from mlxrt.forward.segment import EmbeddedSpan


class MultimodalItem(Protocol):
    """What a session keeps so that it can make the span again whenever its KV is rebuilt."""

    @property
    def start(self) -> int: ...

    @property
    def end(self) -> int: ...

    @property
    def bidirectional(self) -> bool: ...

    @property
    def digest(self) -> bytes:
        """A hash of the content, of at least eight bytes. It joins the prefix key."""

    @property
    def scratch_bytes(self) -> int:
        """The most memory that `span` needs."""

    def span(self) -> EmbeddedSpan:
        """The embeddings. Called on the engine's thread, where it may give way."""
