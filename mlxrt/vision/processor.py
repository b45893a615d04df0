"""An image as a tower takes it, by way of mlx-vlm's processors. Safe in any thread."""

import hashlib
import importlib
import json
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from typing import Any

import mlx.core as mx
import numpy as np

from mlxrt.checkpoints import files
from mlxrt.checkpoints.checkpoint import Checkpoint
from mlxrt.checkpoints.held import HeldFiles
from mlxrt.errors import ImageError
from mlxrt.vision.families import Family

SETTINGS = ("preprocessor_config.json", "processor_config.json")
_LOADING = threading.Lock()


@dataclass(frozen=True)
class Processed:
    """`tokens` replace the template's marker, and the tower gives those from `start` to `end`."""

    tokens: list[int]
    start: int
    end: int
    inputs: dict[str, Any]

    @property
    def nbytes(self) -> int:
        return sum(getattr(value, "nbytes", 0) for value in self.inputs.values())


@contextmanager
def mlx_vlm(module: str) -> Iterator[Any]:
    """A module of mlx-vlm, without the advice to programmers that its loaders print."""
    from transformers.utils import logging

    # Importing it sets these, which would silence transformers in child processes too.
    unset = {"TRANSFORMERS_NO_ADVISORY_WARNINGS", "TRANSFORMERS_VERBOSITY"} - os.environ.keys()
    with _LOADING, warnings.catch_warnings(action="ignore"):
        verbosity = logging.get_verbosity()
        logging.set_verbosity_error()
        try:
            yield importlib.import_module(f"mlx_vlm.{module}")
        finally:
            logging.set_verbosity(verbosity)
            for name in unset:
                os.environ.pop(name, None)


class Processor:
    """Loads at its first use, so that a vision model that is only sent text starts sooner."""

    def __init__(
        self, checkpoint: Checkpoint, held: HeldFiles, family: Family, trust_remote_code: bool
    ) -> None:
        self._held = held
        self.family = family
        self._checkpoint = checkpoint
        self._trust_remote_code = bool(trust_remote_code)
        self._loaded: Any = None
        self._lock = threading.RLock()

    @cached_property
    def marker(self) -> int:
        return self._token(self.family.marker)

    def digest(self, data: bytes, splitting: bool) -> bytes:
        """Differs between any two images that the tower could see differently."""
        splits = b"split" if splitting and self._splits else b"whole"
        return hashlib.sha256(self._settings + splits + hashlib.sha256(data).digest()).digest()

    def process(self, data: bytes, splitting: bool) -> Processed:
        from mlxrt.vision.decoding import decode

        image = decode(data)
        try:
            inputs = self._call(image, splitting and self._splits)
            tokens = np.ravel(inputs.pop("input_ids"))
            rows = np.flatnonzero(tokens == self._token("image_token"))
            return Processed(tokens.tolist(), int(rows[0]), int(rows[-1]) + 1, inputs)
        except Exception as error:  # Each processor has its own way to refuse a shape.
            raise ImageError(
                f"{self._checkpoint.name} cannot take an image of {image.width} x {image.height} "
                f"({files.one_line(error)})"
            ) from error

    def _call(self, image: object, splitting: bool) -> dict[str, Any]:
        with self._lock:
            processor = self._processor()
            if self._splits:
                processor.image_processor.do_image_splitting = splitting
            marker = getattr(processor, self.family.marker)
            output = processor(images=[image], text=[marker])
        # The processors wrap NumPy's results for MLX, whose arrays must not cross threads.
        return {
            name: np.array(value) if isinstance(value, mx.array) else value
            for name, value in output.items()
            if name != "attention_mask"
        }

    def _token(self, name: str) -> int:
        with self._lock:
            processor = self._processor()
            return int(processor.tokenizer.convert_tokens_to_ids(getattr(processor, name)))

    @cached_property
    def _settings(self) -> bytes:
        settings = [json.loads(self._held.settings.get(name, b"{}")) for name in SETTINGS]
        return json.dumps([version("mlx-vlm"), settings], sort_keys=True).encode()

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
        # Not through AutoProcessor: mlx-vlm's patch of it hides errors, and trusts by default.
        package, name = self.family.processor.split(".")
        try:
            with (
                self._held.folder(weights=False) as folder,
                mlx_vlm(f"models.{package}.processing_{package}") as module,
            ):
                processor = getattr(module, name).from_pretrained(
                    str(folder), trust_remote_code=self._trust_remote_code
                )
            processor.tokenizer.backend_tokenizer.post_processor = None  # An image gets no BOS.
        except Exception as error:
            needs_trust = not self._trust_remote_code and "trust_remote_code" in str(error)
            cure = "pass trust_remote_code=True if you trust its code" if needs_trust else ""
            raise ImageError(
                f"cannot load the image processor of {self._checkpoint.name} "
                f"({files.one_line(error)}): {cure or 'check its processor files'}"
            ) from error
        self._splits_by_default = bool(getattr(processor.image_processor, "do_image_splitting", 0))
        return processor
