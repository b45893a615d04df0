"""Ready embeddings that a caller puts in place of some tokens of a prefill."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlxrt.api.checks import checked_count
from mlxrt.errors import InvalidArgument
from mlxrt.forward import segment


@dataclass(frozen=True, eq=False)
class Span:
    """Embeddings, `[end - start, hidden]`, for tokens `start` to `end` of one prefill's chunk.

    `positions`, `[axes, end - start]`, count from the span's first position. `additions` maps a
    layer to what is added to its output on these tokens.
    """

    start: int
    end: int
    embeddings: NDArray[Any]
    bidirectional: bool = False
    positions: NDArray[Any] | None = None
    additions: Mapping[int, NDArray[Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        checked_count("a span's end", self.end, checked_count("a span's start", self.start) + 1)
        # Copied, since the KV may be rebuilt from them long after the caller has moved on.
        try:
            arrays = {
                "embeddings": np.array(self.embeddings, np.float32),
                "positions": None if self.positions is None else np.array(self.positions, np.int32),
                "additions": {int(i): np.array(a, np.float32) for i, a in self.additions.items()},
            }
        except (TypeError, ValueError, AttributeError) as error:
            raise InvalidArgument(f"a span takes arrays of numbers: {error}") from None
        for name, value in arrays.items():
            object.__setattr__(self, name, value)


@dataclass(frozen=True)
class SpanItem:
    """A caller's span at its place in a session."""

    source: Span

    @classmethod
    def at(cls, span: Span, offset: int) -> "SpanItem":
        return cls(replace(span, start=span.start + offset, end=span.end + offset))

    @property
    def start(self) -> int:
        return self.source.start

    @property
    def end(self) -> int:
        return self.source.end

    @property
    def bidirectional(self) -> bool:
        return self.source.bidirectional

    @cached_property
    def digest(self) -> bytes:
        digest = hashlib.sha256(bytes([self.bidirectional]))
        for name, array in self.arrays().items():
            digest.update(name.encode() + array.tobytes())
        return digest.digest()

    @property
    def scratch_bytes(self) -> int:
        return 2 * sum(array.nbytes for array in self.arrays().values())

    def arrays(self) -> dict[str, NDArray[Any]]:
        span = self.source
        positions = {} if span.positions is None else {"positions": span.positions}
        additions = {str(layer): array for layer, array in span.additions.items()}
        return {"embeddings": span.embeddings, **positions, **additions}

    def span(self) -> segment.EmbeddedSpan:
        span = self.source
        return segment.EmbeddedSpan(
            span.start,
            span.end,
            mx.array(span.embeddings),
            span.bidirectional,
            None if span.positions is None else mx.array(span.positions),
            {layer: mx.array(array) for layer, array in span.additions.items()},
        )
