"""Every error that mlxrt raises. Those for bad arguments are also `ValueError`s."""

from typing import Any


class MlxrtError(Exception):
    """The base of all mlxrt errors."""

    # From `generate_many`: the prompt's index and, if the others ran, every row's reply or error.
    row: int | None = None
    replies: list[Any] | None = None

    def __reduce__(self) -> tuple[object, ...]:
        # The default calls the class with the message, which not every `__init__` takes.
        return Exception.__new__, (type(self), *self.args), vars(self)


class InvalidArgument(MlxrtError, ValueError):
    """An argument was refused before any work was done."""


class ContextOverflow(InvalidArgument):
    """A sequence of `tokens` tokens does not fit a context of `limit`."""

    def __init__(self, tokens: int, limit: int) -> None:
        super().__init__(f"prompt is too long: {tokens} tokens > {limit} maximum")
        self.tokens = tokens
        self.limit = limit


class GrammarError(InvalidArgument):
    """A schema, regex or grammar is malformed or cannot be enforced."""


class ImageError(InvalidArgument):
    """An image is damaged, too large, or was sent to a model that cannot see."""


class InvalidDecodeBatch(InvalidArgument):
    """A batch is empty, names a session twice, or holds another model's session."""


class NoPendingDecode(InvalidArgument):
    """A session has no logits to sample from: prefill it first."""


class PendingTokenMismatch(InvalidArgument):
    """A decode row names token `actual`, but the session was last fed `expected`."""

    def __init__(self, expected: int, actual: int) -> None:
        super().__init__(f"the session's pending token is {expected}, not {actual}")
        self.expected = expected
        self.actual = actual


class SessionClosed(InvalidArgument):
    """The session was closed."""


class ModelClosed(MlxrtError):
    """The model was closed."""


class LoadError(MlxrtError):
    """A checkpoint could not be found, fetched or loaded."""


class OutOfMemory(MlxrtError):
    """`what` needs `needed` bytes, and the memory budget has only `available`."""

    cure = ""  # another than a larger budget

    def __init__(self, what: str, needed: int, available: int, cure: str = "") -> None:
        super().__init__(
            f"{what} needs {format_bytes(needed)}, but the memory budget has "
            f"{format_bytes(max(available, 0))}; raise it with memory_limit= (--memory-limit)"
            + (cure and f", or {cure}")
        )
        self.cure = cure
        self.needed = needed
        self.available = available


class BeyondMemory(ContextOverflow, OutOfMemory):
    """An overflow of a context that memory has shortened. `note` says what would help."""

    def __init__(self, tokens: int, limit: int, needed: int, available: int, note: str) -> None:
        MlxrtError.__init__(self, f"prompt is too long: {tokens} tokens > {limit} maximum; {note}")
        self.tokens = tokens
        self.limit = limit
        self.needed = needed
        self.available = available


class GenerationError(MlxrtError):
    """A request failed while it ran. No other request was harmed."""


class EngineFailure(MlxrtError):
    """The model can serve nothing more, as when one of its ranks has died."""


class StorageError(MlxrtError):
    """A saved chat or session could not be written or read."""


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024 or unit == "GiB":
            break
        count /= 1024
    return f"{count:.0f} B" if unit == "B" else f"{count:.2f} {unit}"


def wrong_task(name: str, task: str, wanted: str) -> str:
    kinds = {"generate": "a language model", "embed": "an embedding model", "rerank": "a reranker"}
    return f"{name} is {kinds[task]}, and this needs {kinds[wanted]}"
