"""mlx-vlm, which is an extra: whether it is there, what it has, and importing it quietly."""

import importlib
import os
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

_LOADING = threading.RLock()


def is_installed() -> bool:
    return find_spec("mlx_vlm") is not None


def has_family(config: Mapping[str, Any]) -> bool:
    """Whether it has a language model for this config. Only loading shows if that runs."""
    family = config.get("model_type")
    package = find_spec("mlx_vlm")
    if not isinstance(family, str) or package is None or package.origin is None:
        return False
    models = Path(package.origin).with_name("models")
    # Most are found without the seconds that importing it takes.
    if not (family.isidentifier() and (models / family).is_dir()):
        with mlx_vlm("utils") as utils:
            family = str(utils.get_model_type(config))
    sources = (models / family).glob("*.py") if family.isidentifier() else ()
    return any(b"LanguageModel" in source.read_bytes() for source in sources)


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
