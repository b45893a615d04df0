"""Loading a checkpoint that can see. Works without the extra, and costs text models nothing."""

from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from mlxrt.errors import ImageError
from mlxrt.loading import files
from mlxrt.loading.held import HeldFiles
from mlxrt.loading.source import Source
from mlxrt.loading.weights import Module, Weights, load_weights
from mlxrt.vision.encoder import Encoder
from mlxrt.vision.families import FAMILIES, family_of
from mlxrt.vision.model import Vision
from mlxrt.vision.processor import SETTINGS, Processor

_EXTRA = ("mlx_vlm", "PIL", "pillow_heif")


def available(source: Source) -> bool:
    if not source.has_vision or family_of(source) is None:
        return False
    return _processor_problem(source) is None and all(map(find_spec, _EXTRA))


def _processor_problem(source: Source) -> str | None:
    own, joint = (files.read_json(source.path / name) for name in SETTINGS)
    settings = joint.get("image_processor") or own
    if not settings:  # mlx-vlm would use sizes of its own
        return f"has no {SETTINGS[0]}, which says how images are prepared: copy its original's"
    if settings.get("do_pan_and_scan"):  # each of Gemma 3's crops would need a span of its own
        return "has do_pan_and_scan in its processor's settings, which mlxrt cannot run"
    return None


def refusal(source: Source) -> ImageError:
    """Why a checkpoint that is not `available` takes no images."""
    if not source.has_vision:
        return ImageError(f"{source.name} is a text model: send images to a vision model")
    if family_of(source) is None:
        return ImageError(
            f"mlxrt runs {source.name} on text only; images need one of these architectures, "
            f"without code of its own: {', '.join(FAMILIES)}"
        )
    if problem := _processor_problem(source):
        return ImageError(f"{source.name} {problem}")
    return ImageError("images need the vision extra: pip install '.[vision]'")


def load(
    source: Source,
    *,
    dtype: str,
    adapter: Path | None = None,
    trust_remote_code: bool = False,
    prepare: Callable[[Module], None] | None = None,
    read_first: Callable[[Module], None] | None = None,
) -> tuple[Weights, Vision]:
    """The language model of an `available` checkpoint, with room counted for its tower."""
    family = family_of(source)
    assert family is not None
    held = HeldFiles(source)
    weights = load_weights(
        source,
        dtype=dtype,
        adapter=adapter,
        trust_remote_code=trust_remote_code,
        prepare=prepare,
        read_first=read_first,
    )
    processor = Processor(source, held, family, trust_remote_code)
    vision = Vision(processor, Encoder(source, held, family, weights))
    return replace(weights, nbytes=max(weights.nbytes, source.weight_bytes(dtype))), vision
