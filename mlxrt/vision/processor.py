"""An image as a tower takes it, by way of mlx-vlm's processors. Safe in any thread."""

import hashlib
import json
import sys
import threading
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map

from mlxrt.checkpoints import files
from mlxrt.checkpoints.checkpoint import Checkpoint
from mlxrt.checkpoints.held import HeldFiles
from mlxrt.checkpoints.vlm import mlx_vlm
from mlxrt.errors import ImageError
from mlxrt.models.layers import leaves

SETTINGS = ("preprocessor_config.json", "processor_config.json")
# Inputs that have a value for each token of the prompt.
BY_TOKEN = {"token_type_ids", "mm_token_type_ids", "images_seq_mask"}
_IMAGE_TOKEN_KEYS = ("image_token_id", "image_token_index")


@dataclass(frozen=True)
class Processed:
    """`tokens` replace the template's marker, and the tower gives those from `start` to `end`."""

    tokens: list[int]
    start: int
    end: int
    inputs: dict[str, Any]
    bos: int | None  # what the processor itself put at the start of the prompt

    @property
    def nbytes(self) -> int:
        return sum(getattr(value, "nbytes", 0) for value in leaves(self.inputs))


class Processor:
    """Loads at its first use, so that a vision model that is only sent text starts sooner."""

    def __init__(self, checkpoint: Checkpoint, held: HeldFiles, trust_remote_code: bool) -> None:
        self._held = held
        self._checkpoint = checkpoint
        self._trust_remote_code = bool(trust_remote_code)
        self._loaded: Any = None
        self._lock = threading.RLock()

    @cached_property
    def markers(self) -> list[int]:
        """The tokens that a template may write for an image, the likeliest first."""
        with self._lock:
            processor = self._processor()
            texts = [getattr(processor, name, None) for name in ("image_token", "boi_token")]
            named = [processor.tokenizer.convert_tokens_to_ids(str(x)) for x in texts if x]
        stated = [self._checkpoint.config.get(key) for key in _IMAGE_TOKEN_KEYS]
        return [token for token in (*stated, *named) if isinstance(token, int)]

    def digest(self, data: bytes, splitting: bool) -> bytes:
        """Differs between any two images that the tower could see differently."""
        splits = b"split" if splitting and self._splits else b"whole"
        return hashlib.sha256(self.settings + splits + hashlib.sha256(data).digest()).digest()

    def process(self, data: bytes, marker: int, splitting: bool) -> Processed:
        from mlxrt.vision.decoding import decode

        image = decode(data)
        try:
            inputs = self._call(image, marker, splitting and self._splits)
            bos = self._take_bos(inputs)
            tokens = np.ravel(inputs.pop("input_ids"))
            placeholder = next(each for each in self.markers if each in tokens)
            rows = np.flatnonzero(tokens == placeholder)
            return Processed(tokens.tolist(), int(rows[0]), int(rows[-1]) + 1, inputs, bos)
        except Exception as error:  # Each processor has its own way to refuse a shape.
            raise ImageError(
                f"{self._checkpoint.name} cannot take an image of {image.width} x {image.height} "
                f"({files.one_line(error)})"
            ) from error

    def leaves_text_alone(self, data: bytes, marker: int) -> bool:
        """Whether an image's tokens are the same amid text, where we put them, as by themselves."""
        from mlxrt.vision.decoding import decode

        own = self.process(data, marker, splitting=False).tokens
        inputs = self._call(decode(data), marker, False, "one{}two")
        self._take_bos(inputs)
        whole = np.ravel(inputs["input_ids"])
        with self._lock:
            encode = self._processor().tokenizer.encode
            return bool(whole.tolist() == encode("one") + own + encode("two"))

    @cached_property
    def settings(self) -> bytes:
        settings = [json.loads(self._held.settings.get(name, b"{}")) for name in SETTINGS]
        return json.dumps([version("mlx-vlm"), settings], sort_keys=True).encode()

    def _call(
        self, image: object, marker: int, splitting: bool, around: str = "{}"
    ) -> dict[str, Any]:
        with self._lock:
            processor = self._processor()
            if self._splits:
                processor.image_processor.do_image_splitting = splitting
            text = processor.tokenizer.convert_ids_to_tokens(marker)
            output = processor(images=[image], text=[around.format(text)], return_tensors="mlx")
        # The processors wrap NumPy's results for MLX, whose arrays must not cross threads.
        inputs: dict[str, Any] = tree_map(_as_numpy, dict(output))
        inputs.pop("attention_mask", None)
        if "pixel_values" not in inputs:
            inputs["pixel_values"] = inputs.pop("images")
        return inputs

    def _take_bos(self, inputs: dict[str, Any]) -> int | None:
        bos: int | None = self._processor().tokenizer.bos_token_id
        if np.ravel(inputs["input_ids"])[0] != bos:
            return None
        for name in inputs.keys() & {"input_ids", *BY_TOKEN}:
            inputs[name] = np.reshape(inputs[name], (1, -1))[:, 1:]
        return bos

    @property
    def _splits(self) -> bool:
        self._processor()
        return self._splits_by_default

    def _processor(self) -> Any:
        if self._loaded is None:
            with self._lock:
                self._loaded = self._loaded or self._load()
        return self._loaded

    def _load(self) -> Any:
        try:
            with self._held.folder(weights=False) as folder, mlx_vlm("utils") as utils:
                # Importing a family puts its processor, which needs no PyTorch, in transformers.
                utils.get_model_and_args(self._checkpoint.config)
                _silence_processors()
                trust = self._trust_remote_code
                processor = utils.load_processor(folder, False, trust_remote_code=trust)
            if not hasattr(processor, "tokenizer"):  # transformers has fallen back on that
                raise ValueError("mlx-vlm could not make one from its files")
            processor.tokenizer.backend_tokenizer.post_processor = None  # An image gets no BOS.
        except Exception as error:
            may_need_trust = not self._trust_remote_code and self._held.has_code
            cure = "pass trust_remote_code=True if you trust its code" if may_need_trust else ""
            raise ImageError(
                f"cannot load the image processor of {self._checkpoint.name} "
                f"({files.one_line(error)}): {cure or 'check its processor files'}"
            ) from error
        pixels = getattr(processor, "image_processor", None)
        self._splits_by_default = bool(getattr(pixels, "do_image_splitting", False))
        return processor


def _silence_processors() -> None:
    """Some print as they load. Redirecting stdout would take other threads' replies with it."""
    for name, module in list(sys.modules.items()):
        if name.startswith("mlx_vlm.models.") and ".processing" in name:
            vars(module)["print"] = lambda *_, **__: None


def _as_numpy(value: object) -> object:
    if not isinstance(value, mx.array):
        return value
    return np.array(value.astype(mx.float32) if value.dtype == mx.bfloat16 else value)
