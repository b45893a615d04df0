"""Loading a checkpoint that can see. Works without the extra, and costs text models nothing."""

from dataclasses import replace
from importlib.util import find_spec

from mlxrt.checkpoints import files
from mlxrt.checkpoints.checkpoint import Checkpoint
from mlxrt.checkpoints.held import HeldFiles
from mlxrt.errors import ImageError
from mlxrt.loading.weights import Weights
from mlxrt.vision.encoder import Encoder
from mlxrt.vision.families import FAMILIES, family_of
from mlxrt.vision.model import Vision
from mlxrt.vision.processor import SETTINGS, Processor

_EXTRA = ("mlx_vlm", "PIL", "pillow_heif")


def available(checkpoint: Checkpoint) -> bool:
    if not checkpoint.has_vision or family_of(checkpoint) is None:
        return False
    return _processor_problem(checkpoint) is None and all(map(find_spec, _EXTRA))


def _processor_problem(checkpoint: Checkpoint) -> str | None:
    own, joint = (files.read_json(checkpoint.path / name) for name in SETTINGS)
    settings = joint.get("image_processor") or own
    if not settings:  # mlx-vlm would use sizes of its own
        return f"has no {SETTINGS[0]}, which says how images are prepared: copy its original's"
    if settings.get("do_pan_and_scan"):  # each of Gemma 3's crops would need a span of its own
        return "has do_pan_and_scan in its processor's settings, which mlxrt cannot run"
    return None


def refusal(checkpoint: Checkpoint) -> ImageError:
    """Why a checkpoint that is not `available` takes no images."""
    if not checkpoint.has_vision:
        return ImageError(f"{checkpoint.name} is a text model: send images to a vision model")
    if family_of(checkpoint) is None:
        return ImageError(
            f"mlxrt runs {checkpoint.name} on text only; images need one of these architectures, "
            f"without code of its own: {', '.join(FAMILIES)}"
        )
    problem = _processor_problem(checkpoint)
    if problem:
        return ImageError(f"{checkpoint.name} {problem}")
    return ImageError("images need the vision extra: pip install '.[vision]'")


def attach(
    checkpoint: Checkpoint, held: HeldFiles, weights: Weights, trust_remote_code: bool = False
) -> tuple[Weights, Vision]:
    """Sight for an `available` checkpoint's language model, with room counted for its tower.

    `held` must be from before the `weights` were read, so that both are of one version.
    """
    family = family_of(checkpoint)
    assert family is not None
    processor = Processor(checkpoint, held, family, trust_remote_code)
    vision = Vision(processor, Encoder(checkpoint, held, family, weights))
    with_tower = max(weights.nbytes, checkpoint.weight_bytes(weights.dtype))
    return replace(weights, nbytes=with_tower), vision
