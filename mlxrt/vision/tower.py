"""Loading a checkpoint that can see. Works without the extra, and costs text models nothing."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from mlxrt.errors import ImageError
from mlxrt.loading.source import Source
from mlxrt.loading.weights import Weights

if TYPE_CHECKING:
    from mlxrt.vision.eyes import Vision

_EXTRA = ("mlx_vlm", "PIL", "pillow_heif")


def available(source: Source) -> bool:
    return source.has_vision and all(map(find_spec, _EXTRA))


def refusal(source: Source) -> ImageError:
    """Why a checkpoint that is not `available` takes no images."""
    if not source.has_vision:
        return ImageError(f"{source.name} is a text model: send images to a vision model")
    return ImageError("images need the vision extra: pip install 'mlxrt[vision]'")


def load(
    source: Source, *, dtype: str, adapter: Path | None, trust_remote_code: bool
) -> "tuple[Weights, Vision]":
    raise NotImplementedError
