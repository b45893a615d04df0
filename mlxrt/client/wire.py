"""A backend's values as JSON, for a command that uses a running server. Nothing is pickled.

The routes are private to mlxrt's own commands. A change that old ones cannot read takes a new
`PREFIX`, and they then load the model themselves.
"""

import base64
from typing import Any, TypeGuard

from pydantic import BaseModel, ConfigDict

from mlxrt.api.backend import AnyPrompt, ModelInfo
from mlxrt.api.messages import map_images
from mlxrt.api.options import Options
from mlxrt.api.reply import Chunk
from mlxrt.vision.images import to_bytes

PREFIX = "/cli/v1"


class Description(BaseModel):
    info: ModelInfo
    context_length: int
    defaults: dict[str, Any]


class Accepted(BaseModel):
    prompt_tokens: int
    dropped_turns: int


class Event(BaseModel):
    """A line of a reply. `accepted` comes before any chunk, and an empty event is a heartbeat."""

    model_config = ConfigDict(
        ser_json_bytes="base64", val_json_bytes="base64", ser_json_inf_nan="constants"
    )
    accepted: Accepted | None = None
    choice: int = 0
    chunk: Chunk | None = None
    error: str | None = None


def is_messages(prompt: object) -> TypeGuard[list[Any]]:
    return isinstance(prompt, list) and bool(prompt) and all(isinstance(m, dict) for m in prompt)


def request(prompt: AnyPrompt, options: Options) -> dict[str, Any]:
    """Images go as their content, since the server opens no path."""
    keywords = options.changed()  # so an older server meets no new name that is not used
    if options.images:
        keywords["images"] = [_inline(image) for image in options.images]
    if is_messages(prompt):
        prompt = map_images(prompt, _inline)
    return {"prompt": prompt, "options": keywords}


def _inline(image: object) -> str:
    return base64.b64encode(to_bytes(image)).decode()
