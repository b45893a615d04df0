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
from mlxrt.system import blas as _blas
from mlxrt.system import open_files as _open_files

if TYPE_CHECKING:
    from mlxrt.api.reply import Chunk, Reply
    from mlxrt.api.sampling import Sampling
    from mlxrt.api.speculation import Exactness
    from mlxrt.api.stream import Stream
    from mlxrt.api.types import ToolCall
    from mlxrt.chat import Chat
    from mlxrt.memory.budget import MemoryBudget
    from mlxrt.model import Model, load
    from mlxrt.retrievers import Embedder, Reranker
    from mlxrt.runtime.spans import Span
    from mlxrt.sampling.host import Mirostat
    from mlxrt.session import DecodeInput, Session
    from mlxrt.speculation.certificate import Certificate
    from mlxrt.speculation.strategy import DraftRow, Strategy

# Imported on first use, so that `mlxrt --help` does not wait for MLX and transformers.
_LAZY = {
    "chat": ["Chat"],
    "memory.budget": ["MemoryBudget"],
    "api.reply": ["Chunk", "Reply"],
    "session": ["DecodeInput", "Session"],
    "runtime.spans": ["Span"],
    "api.stream": ["Stream"],
    "model": ["Model", "load"],
    "retrievers": ["Embedder", "Reranker"],
    "sampling.host": ["Mirostat"],
    "api.sampling": ["Sampling"],
    "speculation.certificate": ["Certificate"],
    "api.speculation": ["Exactness"],
    "speculation.strategy": ["DraftRow", "Strategy"],
    "api.types": ["ToolCall"],
}

__all__ = [
    "Certificate",
    "Chat",
    "Chunk",
    "ContextOverflow",
    "DecodeInput",
    "DraftRow",
    "Embedder",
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
    "Reranker",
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
_open_files.spare_mlx_lm()

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _LAZY.items():
            if name in names:
                return getattr(import_module(f"mlxrt.{module}"), name)
        raise AttributeError(f"module 'mlxrt' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
