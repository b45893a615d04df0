"""The boundary between the callers of a model and whatever runs it.

Arguments, results and errors are plain data that pickles, and so are the chunks of a `Stream`.
The cut is above tokenisation, so grammars and image decoders, which can crash natively, are on
the far side of it. Any thread may call, and a call may block.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from mlxrt.api.options import Options
from mlxrt.api.reply import Begun
from mlxrt.api.sampling import Sampling
from mlxrt.api.stats import Stats
from mlxrt.api.stream import Stream
from mlxrt.api.types import Gap
from mlxrt.errors import EngineFailure, ModelClosed

Message = dict[str, Any]
PromptLike = str | Sequence[Mapping[str, Any]] | Sequence[int]


@dataclass(frozen=True)
class Resumed:
    """A prompt that follows the tokens of earlier turns, as with Ollama's `context`."""

    tokens: Sequence[int]
    prompt: PromptLike
    truncates: bool = True  # the oldest tokens go when the context is nearly full


AnyPrompt = PromptLike | Gap | Resumed


@dataclass(frozen=True)
class ModelInfo:
    architecture: str
    tier: str
    tier_reason: str
    dtype: str
    quantization: str | None
    parameters: int
    weight_bytes: int
    kv_bytes_per_token: int
    vocab_size: int
    vision: bool
    reasoning: bool
    has_template: bool
    shares_prefixes: bool = False
    end_tokens: tuple[int, ...] = ()
    streamed_bytes: int = 0  # of experts that stay on disk, as the model does not fit whole
    context_note: str | None = None  # if memory holds less than the model's own context
    drafter: str | None = None  # the trained drafter, or why one that the config lists is not run
    adapters: tuple[str, ...] = ()  # the names that a request may choose
    content_id: str = ""  # changes with the files of the weights, and of an adapter with no name
    adapter_ids: tuple[str, ...] = ()  # likewise, for each of `adapters`


class Turn(NamedTuple):
    """A chat's reply under way."""

    stream: Stream
    dropped_turns: int
    cache_keys: list[int]  # by which the prefix cache knows the prompt; the reply's tokens follow


class SavedChat(NamedTuple):
    messages: list[Message]  # with images as bytes
    cache_keys: list[int] | None  # of the KV that goes with them
    adapter: str | None = None


class BackendLost(EngineFailure):
    """The process that held the model is gone. `worker` tells one such loss from another."""

    def __init__(self, reason: str, worker: int) -> None:
        super().__init__(reason)
        self.worker = worker

    def again(self) -> "BackendLost":
        """A copy for one more caller: a shared error would collect all their tracebacks."""
        return BackendLost(str(self), self.worker)


class Unloaded(ModelClosed):
    """The model has made room for others. Load it again, and go on."""

    def __init__(self) -> None:
        super().__init__("the model was unloaded to make room")


class Backend(Protocol):
    """One loaded model."""

    name: str
    info: ModelInfo
    defaults: Sampling  # the checkpoint's own, for `Sampling.completed`

    @property
    def context_length(self) -> int:
        """As much of the model's context as the memory budget holds."""

    def submit(
        self,
        prompts: Sequence[AnyPrompt],
        options: Options,
        n: int = 1,
        streaming: bool = True,
        begun: Sequence[Begun] = (),
    ) -> list[Stream]:
        """Start `n` replies to each prompt, in that order; if any is refused, none starts.

        Closing a stream cancels its request. `streaming` is false when only the end is awaited.
        Replies that were interrupted go on from what each has `begun`. A prompt's logprobs come
        with its first reply alone.
        """

    def submit_turn(
        self,
        messages: list[Message],
        options: Options,
        dropped_turns: int | None,
        streaming: bool = True,
        begun: Sequence[Begun] = (),
    ) -> Turn:
        """Start a reply without the oldest `dropped_turns` turns, or more if it needs the room.

        A caller that keeps no count gives None, and gets a cut that later turns will find again.
        """

    def tokenize(self, prompt: AnyPrompt, options: Options) -> list[int]:
        """The tokens that `submit` would run, however many."""

    def encode(self, text: str) -> list[int]: ...

    def detokenize(self, tokens: Sequence[int]) -> str: ...

    def save_chat(self, path: Path, chat: SavedChat) -> None: ...

    def load_chat(self, path: Path) -> SavedChat:
        """Read a chat's file, and put its KV into the prefix cache if it is this model's."""

    def stats(self) -> Stats: ...

    def close(self) -> None: ...
