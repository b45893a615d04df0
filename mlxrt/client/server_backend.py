"""The `Backend` of a running server. A chat's file is written here, and its KV stays there."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, cast

from pydantic import ValidationError

from mlxrt.api.backend import AnyPrompt, Message, SavedChat, Turn
from mlxrt.api.options import Options
from mlxrt.api.reply import Begun, Chunk, Reply, Timing, Usage
from mlxrt.api.sampling import Sampling
from mlxrt.api.stats import Stats, StepRecord
from mlxrt.api.stream import Mailbox, Stream
from mlxrt.client import wire
from mlxrt.client.http import Response, ask
from mlxrt.client.running import Server
from mlxrt.errors import EngineFailure, GenerationError, MlxrtError, ModelClosed
from mlxrt.kv.disk.file_format import StoredFile
from mlxrt.runtime import chat_file


class _Replies:
    """The choices of one request, which a thread reads from its connection."""

    def __init__(self, server: Server, body: dict[str, Any], n: int) -> None:
        self._began = time.monotonic()
        self._url = server.url
        self._response = Response(server, f"{wire.PREFIX}/submit", body | {"n": n})
        self._events = self._read()
        self.accepted = next(event.accepted for event in self._events if event.accepted)
        self._mailboxes = [Mailbox() for _ in range(n)]
        self._chunks: list[list[Chunk]] = [[] for _ in range(n)]

    def start(self) -> list[Stream]:
        threading.Thread(target=self._deliver, name="mlxrt-reply", daemon=True).start()
        return [Stream(box, self.accepted.prompt_tokens, self._cancel) for box in self._mailboxes]

    def _read(self) -> Iterator[wire.Event]:
        try:
            for event in map(wire.Event.model_validate_json, self._response.lines()):
                if event.error is not None:
                    raise GenerationError(event.error)
                yield event
        except ValidationError:  # the last line was cut short
            pass
        raise EngineFailure(f"lost the server at {self._url} before the reply ended")

    def _deliver(self) -> None:
        try:
            for event in self._events:
                if event.chunk is not None:
                    self._chunks[event.choice].append(event.chunk)
                    self._mailboxes[event.choice].put(event.chunk)
                    if event.chunk.reply:
                        self._cancel()
        except MlxrtError as error:
            for mailbox, chunks in zip(self._mailboxes, self._chunks, strict=True):
                mailbox.put(self._cut_short(chunks) if mailbox.cancelled else error)

    def _cancel(self) -> None:
        if all(mailbox.cancelled or mailbox.outcome for mailbox in self._mailboxes):
            self._response.hang_up()

    def _cut_short(self, chunks: list[Chunk]) -> Chunk:
        tokens = [token for chunk in chunks for token in chunk.tokens]
        text = "".join(c.text for c in chunks)
        reasoning = "".join(c.reasoning for c in chunks)
        usage = Usage(self.accepted.prompt_tokens, 0, len(tokens))
        timing = Timing(0.0, time.monotonic() - self._began)
        return Chunk(reply=Reply(text, tokens, "cancelled", usage, timing, reasoning=reasoning))


class ServerBackend:
    """Has the server load `served`, if it has not yet."""

    def __init__(self, server: Server, served: str) -> None:
        self.name = server.models[served]
        self._server = server
        self._model = {"model": served}
        found = wire.Description.model_validate(self._ask(f"{wire.PREFIX}/describe"))
        self.info = found.info
        self.context_length = found.context_length
        self.defaults = Sampling(**found.defaults)

    def submit(
        self,
        prompts: Sequence[AnyPrompt],
        options: Options,
        n: int = 1,
        streaming: bool = True,
        begun: Sequence[Begun] = (),
    ) -> list[Stream]:
        assert not begun, "the server itself goes on with an interrupted reply"
        streams: list[Stream] = []
        with ExitStack() as unless_all_start:
            for prompt in prompts:
                body = self._model | wire.request(prompt, options) | {"streaming": streaming}
                replies = _Replies(self._server, body, n)
                streams += map(unless_all_start.enter_context, replies.start())
            unless_all_start.pop_all()
        return streams

    def submit_turn(
        self,
        messages: list[Message],
        options: Options,
        dropped_turns: int | None,
        streaming: bool = True,
        begun: Sequence[Begun] = (),
    ) -> Turn:
        assert not begun
        turn = {"turn": {"dropped_turns": dropped_turns}, "streaming": streaming}
        replies = _Replies(self._server, self._model | wire.request(messages, options) | turn, 1)
        return Turn(replies.start()[0], replies.accepted.dropped_turns, [])

    def tokenize(self, prompt: AnyPrompt, options: Options) -> list[int]:
        return list(self._ask(f"{wire.PREFIX}/tokenize", **wire.request(prompt, options))["tokens"])

    def encode(self, text: str) -> list[int]:
        return cast(list[int], self._ask("/tokenize", prompt=text)["tokens"])

    def detokenize(self, tokens: Sequence[int]) -> str:
        return str(self._ask("/detokenize", tokens=list(tokens))["prompt"])

    def save_chat(self, path: Path, chat: SavedChat) -> None:
        chat_file.contents_of(chat.messages, chat.adapter).write(path, chat_file.KIND)

    def load_chat(self, path: Path) -> SavedChat:
        file = StoredFile(path, chat_file.KIND)
        return SavedChat(chat_file.messages_in(file), None, chat_file.adapter_in(file))

    def stats(self) -> Stats:
        for model in ask(self._server, "/stats")["models"]:
            stats = model.get("stats")
            if stats and self._server.models.get(model["name"]) == self.name:
                return Stats(**stats | {"recent": tuple(StepRecord(**s) for s in stats["recent"])})
        raise ModelClosed(f"the server has unloaded {self.name}")

    def close(self) -> None:
        """The model stays loaded, for the server's other clients."""

    def _ask(self, path: str, **body: object) -> Any:
        return ask(self._server, path, self._model | body)
