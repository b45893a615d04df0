"""An LLM runtime on MLX that serves many conversations in one forward pass."""

from importlib import import_module
from typing import TYPE_CHECKING

from mlxrt.errors import (
    ContextOverflow,
    EngineFailure,
    GenerationError,
    GrammarError,
    ImageError,
    InvalidArgument,
    InvalidDecodeBatch,
    LoadError,
    MlxrtError,
    ModelClosed,
    NoPendingDecode,
    OutOfMemory,
    PendingTokenMismatch,
    SessionClosed,
    StorageError,
)
from mlxrt.loading import blas as _blas

if TYPE_CHECKING:
    from mlxrt.chat import Chat
    from mlxrt.engine.budget import MemoryBudget
    from mlxrt.engine.reply import Chunk, Reply
    from mlxrt.engine.session import DecodeInput, Session
    from mlxrt.engine.spans import Span
    from mlxrt.engine.stream import Stream
    from mlxrt.model import Model, load
    from mlxrt.sampling.host import Mirostat
    from mlxrt.sampling.settings import Sampling
    from mlxrt.speculation.certificate import Certificate, Exactness
    from mlxrt.speculation.strategy import DraftRow, Strategy
    from mlxrt.text.types import ToolCall

# Imported on first use, so that `mlxrt --help` does not wait for MLX and transformers.
_LAZY = {
    "chat": ["Chat"],
    "engine.budget": ["MemoryBudget"],
    "engine.reply": ["Chunk", "Reply"],
    "engine.session": ["DecodeInput", "Session"],
    "engine.spans": ["Span"],
    "engine.stream": ["Stream"],
    "model": ["Model", "load"],
    "sampling.host": ["Mirostat"],
    "sampling.settings": ["Sampling"],
    "speculation.certificate": ["Certificate", "Exactness"],
    "speculation.strategy": ["DraftRow", "Strategy"],
    "text.types": ["ToolCall"],
}

__all__ = [
    "Certificate",
    "Chat",
    "Chunk",
    "ContextOverflow",
    "DecodeInput",
    "DraftRow",
    "EngineFailure",
    "Exactness",
    "GenerationError",
    "GrammarError",
    "ImageError",
    "InvalidArgument",
    "InvalidDecodeBatch",
    "LoadError",
    "MemoryBudget",
    "Mirostat",
    "MlxrtError",
    "Model",
    "ModelClosed",
    "NoPendingDecode",
    "OutOfMemory",
    "PendingTokenMismatch",
    "Reply",
    "Sampling",
    "Session",
    "SessionClosed",
    "Span",
    "StorageError",
    "Strategy",
    "Stream",
    "ToolCall",
    "load",
]

_blas.bind()  # has no effect once MLX is imported

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _LAZY.items():
            if name in names:
                return getattr(import_module(f"mlxrt.{module}"), name)
        raise AttributeError(f"module 'mlxrt' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
