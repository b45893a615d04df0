"""A model's sight: images take their places in a prompt, and become spans when their turn comes."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from cachetools import LRUCache, cachedmethod

from mlxrt.errors import ImageError
from mlxrt.forward.segment import EmbeddedSpan
from mlxrt.text.prompts.prompt import Prompt
from mlxrt.text.vocabulary import Vocabulary
from mlxrt.vision.encoder import Encoder
from mlxrt.vision.images import MAX_IMAGES, to_bytes
from mlxrt.vision.item import MultimodalItem
from mlxrt.vision.processor import Processed, Processor
from mlxrt.vision.trial import Traits

_KEPT_LAYOUT_TOKENS = 1 << 20
_KEPT_PIXEL_BYTES = 256 << 20
_KEPT_SPAN_BYTES = 2 << 30


@dataclass(frozen=True)
class _Image:
    digest: bytes
    data: bytes = field(repr=False)
    marker: int
    splitting: bool


def _by_digest(_: object, image: _Image) -> bytes:
    return image.digest


@dataclass(frozen=True)
class _Layout:
    """All that a prompt needs of an image, so that one sent again is not decoded again."""

    tokens: list[int]
    start: int
    end: int
    scratch_bytes: int


@dataclass(frozen=True)
class _ImageItem:
    start: int
    end: int
    bidirectional: bool
    scratch_bytes: int
    image: _Image
    vision: "Vision"  # A weak proxy: a chat that outlives its model must not pin the weights.

    @property
    def digest(self) -> bytes:
        return self.image.digest

    def span(self) -> EmbeddedSpan:
        return replace(
            self.vision._encode(self.image),
            start=self.start,
            end=self.end,
            bidirectional=self.bidirectional,
            causal_in_full_layers=self.vision.is_causal_in_full_layers,
        )


class Vision:
    """`place` is safe in any thread. The rest, and an item's `span`, belong to the engine's."""

    def __init__(
        self,
        processor: Processor,
        encoder: Encoder,
        traits: Callable[[int], Traits],
        is_causal_in_full_layers: bool,
    ) -> None:
        self.is_causal_in_full_layers = is_causal_in_full_layers
        self._traits = traits
        self._processor = processor
        self._encoder = encoder
        self._layouts = LRUCache[bytes, _Layout](_KEPT_LAYOUT_TOKENS, lambda it: len(it.tokens))
        self._pixels = LRUCache[bytes, Processed](_KEPT_PIXEL_BYTES, lambda it: it.nbytes)
        self._spans = LRUCache[bytes, EmbeddedSpan](_KEPT_SPAN_BYTES, _span_bytes)
        self._lock = threading.Lock()

    @property
    def nbytes(self) -> int:
        """The pixels and the tower output that are kept."""
        return int(self._pixels.currsize + self._spans.currsize)

    def evict(self) -> None:
        with self._lock:
            if self._pixels:
                self._pixels.popitem()
            elif self._spans:
                self._spans.popitem()

    def place(
        self, prompt: Prompt, *, splitting: bool = True
    ) -> tuple[Prompt, list[MultimodalItem]]:
        """Replace each of the template's image markers with the tokens of its image."""
        if not prompt.images:
            return prompt, []
        assert prompt.vocabulary is not None
        files = _read(prompt.images)
        marker = next((each for each in self._processor.markers if each in prompt.tokens), -1)
        markers = [at for at, token in enumerate(prompt.tokens) if token == marker]
        if len(markers) != len(files):
            raise ImageError(
                f"the chat template made {len(markers)} places for {len(files)} images: "
                "put images in user messages"
            )
        traits = self._traits(marker)
        if traits.bos is not None and prompt.tokens[0] != traits.bos:
            boundaries = tuple(boundary + 1 for boundary in prompt.boundaries)
            opened = replace(prompt, tokens=[traits.bos, *prompt.tokens], boundaries=boundaries)
            return self.place(opened, splitting=splitting)
        tokens = prompt.tokens[: markers[0]]
        growth = []
        mm_items: list[MultimodalItem] = []
        for index, (data, until) in enumerate(zip(files, [*markers[1:], None], strict=True)):
            before = len(tokens)
            text = prompt.tokens[markers[index] + 1 : until]
            with _naming(index, len(files)):
                image = _Image(self._processor.digest(data, splitting), data, marker, splitting)
                mm_items.append(self._append(tokens, image, traits, prompt.vocabulary))
            _extend(tokens, text, prompt.vocabulary)
            growth.append(len(tokens) - before - len(text) - 1)
        boundaries = tuple(
            boundary + sum(more for at, more in zip(markers, growth, strict=True) if at < boundary)
            for boundary in prompt.boundaries
        )
        return replace(prompt, tokens=tokens, boundaries=boundaries), mm_items

    def _append(
        self, tokens: list[int], image: _Image, traits: Traits, vocabulary: Vocabulary
    ) -> MultimodalItem:
        layout = self._lay_out(image)
        _extend(tokens, layout.tokens, vocabulary)
        offset = len(tokens) - len(layout.tokens)
        start = offset + layout.start
        end = offset + layout.end
        if traits.filler is not None:
            tokens[start:end] = [traits.filler] * (end - start)
        return _ImageItem(
            start, end, traits.bidirectional, layout.scratch_bytes, image, weakref.proxy(self)
        )

    @cachedmethod(lambda self: self._pixels, _by_digest, lambda self: self._lock)
    def _process(self, image: _Image) -> Processed:
        return self._processor.process(image.data, image.marker, image.splitting)

    @cachedmethod(lambda self: self._spans, _by_digest)
    def _encode(self, image: _Image) -> EmbeddedSpan:
        span = self._encoder.encode(self._process(image))
        with self._lock:
            self._pixels.pop(image.digest, None)  # the span is kept in their place
        return span

    @cachedmethod(lambda self: self._layouts, _by_digest, lambda self: self._lock)
    def _lay_out(self, image: _Image) -> _Layout:
        pixels = self._process(image)
        return _Layout(pixels.tokens, pixels.start, pixels.end, self._encoder.scratch_bytes(pixels))


def _read(images: tuple[object, ...]) -> list[bytes]:
    """Every header is checked before any pixel is decoded, so that a refusal is quick."""
    from mlxrt.vision.decoding import read_header

    if len(images) > MAX_IMAGES:
        raise ImageError(f"a request takes at most {MAX_IMAGES} images, not {len(images)}")
    files = []
    for index, image in enumerate(images):
        with _naming(index, len(images)):
            files.append(to_bytes(image))
            read_header(files[-1])
    return files


@contextmanager
def _naming(index: int, count: int) -> Iterator[None]:
    try:
        yield
    except ImageError as error:
        if count == 1:
            raise
        raise ImageError(f"image {index + 1} of {count}: {error}") from error


def _extend(tokens: list[int], more: list[int], vocabulary: Vocabulary) -> None:
    """Line breaks that meet at the seam are one token to a tokenizer that is given all the text."""
    seam = [vocabulary.token_bytes(token) for token in tokens[-1:] + more[:1]]
    if len(seam) == 2 and all(piece and not piece.strip(b"\n") for piece in seam):
        merged = vocabulary.encode(b"".join(seam).decode())
        if len(merged) == 1:
            tokens[-1] = merged[0]
            more = more[1:]
    tokens += more


def _span_bytes(span: EmbeddedSpan) -> int:
    arrays = [span.embeddings, span.positions, *span.additions.values()]
    return sum(array.nbytes for array in arrays if array is not None)
