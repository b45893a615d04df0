"""Checks a small image against mlx-vlm's own model, once for each kind of checkpoint.

We give a language model an image's embeddings, positions and additions to layers, and no more.
Nothing but its logits would show that a family needs cross-attention, a mask or other positions.

Both sides are read anew, a layer at a time, so it needs little memory and no adapter or sharding
gets in the way. They compute in float32, so that rounding hides nothing.
"""

import contextlib
import io
import json
import threading
from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlxrt.checkpoints import files
from mlxrt.checkpoints.checkpoint import Checkpoint, digest
from mlxrt.checkpoints.config import text_section
from mlxrt.checkpoints.finding import locate
from mlxrt.checkpoints.held import HeldFiles
from mlxrt.errors import ImageError, InvalidArgument, LoadError
from mlxrt.forward.packed import pack_unprobed
from mlxrt.forward.patching.shadow import hook, shadow
from mlxrt.forward.segment import EmbeddedSpan, Segment
from mlxrt.loading import assembly
from mlxrt.loading.from_vlm import forget_notes, spread
from mlxrt.loading.weights import Module, Weights
from mlxrt.models.layers import leaves
from mlxrt.system import gpu_errors, paths
from mlxrt.system.tasks import give_way
from mlxrt.vision.encoder import Encoder, lazy_model
from mlxrt.vision.layers import embedding_of, layers_of
from mlxrt.vision.processor import Processed, Processor

VERSION = 2
_BEFORE = [41, 97, 58, 66, 77, 38, 112, 73]
_AFTER = [105, 52, 91, 84, 35, 120, 49, 63]
# The error after the image may be this multiple of that before it, within these shares of the
# difference between two tokens' logits.
_OVER_TEXT = 4
_LEAST_BOUND = 0.003
_GREATEST_BOUND = 0.05


class Traits(NamedTuple):
    """How a family takes an image, beyond what its tower gives."""

    bidirectional: bool = False
    filler: int | None = None  # the token that per-layer embeddings see in place of an image's
    bos: int | None = None  # its processor starts every prompt with this, whatever the template


class _Verdict(NamedTuple):
    traits: Traits
    refusal: str | None = None


class Trial:
    def __init__(
        self,
        checkpoint: Checkpoint,
        held: HeldFiles,
        language: Weights,
        processor: Processor,
        encoder: Encoder,
    ) -> None:
        self._checkpoint = checkpoint
        self._held = held
        self._language = language
        self._processor = processor
        self._encoder = encoder
        self._verdict: _Verdict | None = None
        self._lock = threading.Lock()

    def traits(self, marker: int, run: Callable[[Callable[[], Any], int], Any]) -> Traits:
        """Raises if it is refused. `run` is as for `tower.attach`."""
        with self._lock:
            self._verdict = self._verdict or _read(self._path)
            if self._verdict is None and not self._processor.leaves_text_alone(_picture(), marker):
                self._verdict = _Verdict(Traits(), "its processor also rewrites the text")
            if self._verdict is None:
                image = self._processor.process(_picture(), marker, splitting=False)
                self._verdict = run(lambda: self._judge(image), self._bytes_for(image))
        assert self._verdict
        traits, refusal = self._verdict
        if refusal:
            name = self._checkpoint.name
            raise ImageError(f"mlxrt runs {name} on text only: with an image, {refusal}")
        return traits

    @property
    def _path(self) -> Path:
        versions = [version(name) for name in ("mlxrt", "mlx-lm")]
        key = [VERSION, self._checkpoint.config, self._processor.settings.decode(), versions]
        return paths.cache_dir() / "sight" / f"{digest(key)}.json"

    def _bytes_for(self, image: Processed) -> int:
        text = text_section(self._checkpoint.config)
        weight_bytes = self._checkpoint.weight_bytes(self._language.dtype)
        layer_bytes = weight_bytes // max(text.get("num_hidden_layers", 1), 1)
        logit_bytes = 4 * len(image.tokens) * text.get("vocab_size", 0)
        return int(self._encoder.scratch_bytes(image) + 4 * layer_bytes + 3 * logit_bytes)

    def _judge(self, image: Processed) -> _Verdict:
        span = self._encoder.encode(image)
        try:
            with self._held.folder(weights=True) as folder:
                verdict = self._compare(folder, image, span)
        except LoadError as error:
            raise ImageError(str(error)) from error
        except Exception as error:  # Model files raise whatever their inputs lead them to.
            if gpu_errors.kind_of(error):
                raise
            return _Verdict(Traits(), f"it cannot be checked ({files.one_line(error)})")
        _write(self._path, verdict)
        return verdict

    def _compare(self, folder: Path, image: Processed, span: EmbeddedSpan) -> _Verdict:
        before = _BEFORE + self._encoder.lead
        tokens = before + image.tokens + _AFTER
        start = len(before) + image.start
        span = replace(span, start=start, end=start + span.end)
        expected = self._theirs(
            folder, tokens, self._encoder.inputs(image, len(before), len(_AFTER))
        )
        scale = spread(expected[1:], expected[:-1])
        for traits in self._candidates(image):
            try:
                found = self._ours(folder, tokens, span, traits)
            except InvalidArgument:  # this model cannot take such a span
                continue
            on_text = spread(found[: len(_BEFORE)], expected[: len(_BEFORE)])
            bound = np.clip(_OVER_TEXT * on_text, _LEAST_BOUND * scale, _GREATEST_BOUND * scale)
            if spread(found[len(_BEFORE) :], expected[len(_BEFORE) :]) <= bound:
                return _Verdict(traits)
        return _Verdict(Traits(), "it needs more than embeddings, and would differ from mlx-vlm")

    def _candidates(self, image: Processed) -> list[Traits]:
        """The likeliest first, since each costs a pass."""
        text = text_section(self._checkpoint.config)
        filler = 0 if text.get("hidden_size_per_layer_input") else None
        is_likely = "token_type_ids" in image.inputs or text.get("use_bidirectional_attention")
        orders = (True, False) if is_likely else (False, True)
        return [Traits(bidirectional, filler, image.bos) for bidirectional in orders]

    def _theirs(self, folder: Path, tokens: list[int], inputs: dict[str, Any]) -> np.ndarray:
        embedding = embedding_of(self._language.module)
        if embedding is not None:
            embedding = shadow(embedding)[id(embedding)]
            hook(embedding, _in_float32)
        model = lazy_model(folder, embedding).update(self._encoder.tower)
        forget_notes(model.language_model)
        _ReadOnce(model.language_model, is_on=True)
        output = model(mx.array([tokens]), inputs.pop("pixel_values"), mask=None, **inputs)
        return _ends(getattr(output, "logits", output)[0])

    def _ours(
        self, folder: Path, tokens: list[int], span: EmbeddedSpan, traits: Traits
    ) -> np.ndarray:
        module = assembly.assemble(locate(folder), trust_remote_code=False)
        embedding = embedding_of(module)
        if embedding is not None:
            hook(embedding, _in_float32)
        if traits.filler is not None:
            fillers = [traits.filler] * (span.end - span.start)
            tokens = tokens[: span.start] + fillers + tokens[span.end :]
        read_once = _ReadOnce(module, is_on=False)  # packing traces the model, and reads nothing
        packed = pack_unprobed(module, kv_bits=None, may_compile=False)
        read_once.is_on = True
        spans = [replace(span, bidirectional=traits.bidirectional)]
        segment = Segment(packed.store.new(), len(tokens), len(tokens), spans=spans)
        return _ends(packed.run([segment], mx.array(tokens)).logits)


class _ReadOnce:
    """Once it `is_on`, each of a model's layers lets go of its weights when it has run."""

    def __init__(self, model: Module, *, is_on: bool) -> None:
        self.is_on = is_on
        for layer in layers_of(model):
            hook(layer, self._call)

    def _call(self, method: Callable[..., Any], layer: Module, *args: Any, **kwargs: Any) -> Any:
        output = method(layer, *args, **kwargs)
        if self.is_on:
            mx.eval(output)
            for array in leaves(layer.parameters()):
                array[...] = 0  # in place, since copies of the layer hold the same arrays
            give_way()
        return output


def _in_float32(method: Callable[..., Any], *arguments: Any) -> Any:
    """All that follows is then promoted, and no weight is held in float32."""
    return method(*arguments).astype(mx.float32)


def _ends(logits: Any) -> np.ndarray:
    """The rows of the text on either side."""
    return np.array(
        mx.concatenate([logits[: len(_BEFORE)], logits[-len(_AFTER) :]]).astype(mx.float32)
    )


def _picture() -> bytes:
    """Coloured blocks, and wider than high, so that positions matter."""
    from PIL import Image

    blocks = np.random.default_rng(0).integers(0, 256, (4, 6, 3), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(blocks.repeat(16, axis=0).repeat(16, axis=1)).save(file, "PNG")
    return file.getvalue()


def _read(path: Path) -> _Verdict | None:
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        saved = json.loads(path.read_text())
        if saved["version"] == VERSION:
            return _Verdict(Traits(**saved["traits"]), saved["refusal"])
    return None


def _write(path: Path, verdict: _Verdict) -> None:
    saved = {"version": VERSION, "traits": verdict.traits._asdict(), "refusal": verdict.refusal}
    with contextlib.suppress(OSError):  # without the file, the next load checks again
        paths.write_atomically(path, lambda target: target.write_text(json.dumps(saved)))
