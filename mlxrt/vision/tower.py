"""Loading a checkpoint that can see. Works without the extra, and costs text models nothing."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

from mlxrt.checkpoints import files, vlm
from mlxrt.checkpoints.checkpoint import Checkpoint
from mlxrt.checkpoints.config import text_section
from mlxrt.checkpoints.held import HeldFiles
from mlxrt.errors import ImageError
from mlxrt.loading.weights import Weights
from mlxrt.system.extras import how_to_install
from mlxrt.vision.encoder import Encoder
from mlxrt.vision.model import Vision
from mlxrt.vision.processor import SETTINGS, Processor
from mlxrt.vision.trial import Trial

_EXTRA = ("mlx_vlm", "PIL", "pillow_heif")


def available(checkpoint: Checkpoint) -> bool:
    if not checkpoint.has_vision or "model_file" in checkpoint.config:
        return False
    has_extra = all(map(find_spec, _EXTRA))
    return has_extra and vlm.has_family(checkpoint.config) and not _processor_problem(checkpoint)


def _processor_problem(checkpoint: Checkpoint) -> str | None:
    own, joint = (files.read_json(checkpoint.path / name) for name in SETTINGS)
    settings = joint.get("image_processor") or own or ("image_mean" in joint and joint)
    if not settings:  # mlx-vlm would use sizes of its own
        return f"has no {SETTINGS[0]}, which says how images are prepared: copy its original's"
    if settings.get("do_pan_and_scan"):  # each of Gemma 3's crops would need a span of its own
        return "has do_pan_and_scan in its processor's settings, which mlxrt cannot run"
    return None


def refusal(checkpoint: Checkpoint) -> ImageError:
    """Why a checkpoint that is not `available` takes no images."""
    if not checkpoint.has_vision:
        return ImageError(f"{checkpoint.name} is a text model: send images to a vision model")
    if not all(map(find_spec, _EXTRA)):
        return ImageError(f"images need the vision extra: {how_to_install('vision')}")
    if "model_file" in checkpoint.config or not vlm.has_family(checkpoint.config):
        return ImageError(
            f"mlxrt runs {checkpoint.name} on text only: images need an architecture that mlx-vlm "
            "has, without code of its own"
        )
    return ImageError(f"{checkpoint.name} {_processor_problem(checkpoint)}")


def attach(
    checkpoint: Checkpoint,
    held: HeldFiles,
    weights: Weights,
    trust_remote_code: bool = False,
    run: Callable[[Callable[[], Any], int], Any] = lambda work, nbytes: work(),
) -> tuple[Weights, Vision]:
    """Sight for an `available` checkpoint's language model, with room counted for its tower.

    `held` must be from before the `weights` were read, so that both are of one version. `run`
    does work that takes some bytes, on the engine's thread.
    """
    processor = Processor(checkpoint, held, trust_remote_code)
    encoder = Encoder(checkpoint, held, weights)
    trial = Trial(checkpoint, held, weights, processor, encoder)
    # Here transformers, which such a model is made for, departs from mlx-vlm.
    sees_ahead = text_section(checkpoint.config).get("use_bidirectional_attention")
    vision = Vision(processor, encoder, partial(trial.traits, run=run), sees_ahead == "vision")
    with_tower = checkpoint.weight_bytes(weights.dtype)
    if weights.experts:
        with_tower -= weights.experts.stored_bytes - weights.experts.least_bytes
    return replace(weights, nbytes=max(weights.nbytes, with_tower)), vision
