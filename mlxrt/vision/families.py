"""The vision architectures that are checked against mlx-vlm, and how they differ.

The language model is mlx-lm's, so what mlx-vlm's own does with an image, beyond reading its
embeddings, has to be said here. Nothing else would show that a family needs more.
"""

from dataclasses import dataclass, replace

from mlxrt.checkpoints.checkpoint import Checkpoint
from mlxrt.checkpoints.config import text_section


@dataclass(frozen=True)
class Family:
    processor: str  # A class in mlx-vlm, after the package whose processing module has it.
    marker: str = "image_token"  # The processor's name for what a template writes for an image.
    bidirectional: bool = False
    causal_in_full_layers: bool = False
    prescaled: bool = False  # mlx-vlm applies the embedding scale early, and mlx-lm does again.
    filler: int | None = None  # The token that per-layer embeddings see in place of an image.


_QWEN3 = Family("qwen3_vl.Qwen3VLProcessor")
FAMILIES = {
    "gemma3": Family("gemma3.Gemma3Processor", marker="boi_token", bidirectional=True),
    "gemma4": Family("gemma4.Gemma4Processor", prescaled=True, filler=0),
    "idefics3": Family("idefics3.Idefics3Processor"),
    "lfm2_vl": Family("lfm2_vl.Lfm2VlProcessor"),
    "llava": Family("llava.LlavaProcessor"),
    "mistral3": Family("mistral3.Mistral3Processor"),
    "pixtral": Family("pixtral.PixtralProcessor"),
    "qwen2_5_vl": Family("qwen2_5_vl.Qwen2_5_VLProcessor"),
    "qwen2_vl": Family("qwen2_vl.Qwen2VLProcessor"),
    "qwen3_5": _QWEN3,
    "qwen3_5_moe": _QWEN3,
    "qwen3_vl": _QWEN3,
    "qwen3_vl_moe": _QWEN3,
    "smolvlm": Family("smolvlm.SmolVLMProcessor"),
}


def family_of(checkpoint: Checkpoint) -> Family | None:
    family = FAMILIES.get(checkpoint.architecture.replace("-", "_"))
    if family is None or "model_file" in checkpoint.config:
        return None
    if text_section(checkpoint.config).get("use_bidirectional_attention") == "vision":
        return replace(family, bidirectional=True, causal_in_full_layers=True)
    return family
