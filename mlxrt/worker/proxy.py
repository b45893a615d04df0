"""The server's side: calls to a worker, and the `Backend` that is made of them."""

import socket
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, cast

from mlxrt.api.backend import AnyPrompt, BackendLost, Message, ModelInfo, SavedChat, Turn
from mlxrt.api.options import Options
from mlxrt.api.reply import Begun
from mlxrt.api.retrieval import Embedding, Outputs, PartlyDone, Reranking
from mlxrt.api.sampling import Sampling
from mlxrt.api.stats import Stats
from mlxrt.api.stream import Mailbox, Stream
from mlxrt.errors import EngineFailure
from mlxrt.worker.channel import LOADER, Answer, Call, Cancel, Channel, Delivery


class Client:
    """Any thread may call. One thread runs `listen`, and then `fail`.

    With `on_failure`, which must end the worker, callers hear of that and not of a failed engine.
    """

    def __init__(
        self, connection: socket.socket, on_failure: Callable[[EngineFailure], None] | None = None
    ) -> None:
        self._on_failure = on_failure
        self.channel = Channel(connection)
        self.loss: BackendLost | None = None
        self._lock = threading.Lock()
        self._numbers = count(LOADER + 1)
        self._calls: dict[int, Future[Any]] = {}
        self._mailboxes: dict[int, Mailbox] = {}

    def ask(self, target: int, method: str, *arguments: object) -> Future[Any]:
        answer: Future[Any] = Future()
        with self._lock:
            if self.loss:
                raise self.loss.again()
            number = next(self._numbers)
            self._calls[number] = answer
        try:
            self.channel.send(Call(number, target, method, arguments))
        except BaseException:
            self._calls.pop(number, None)
            raise
        return answer

    def listen(self) -> None:
        """Hand out answers and chunks until the channel closes."""
        for message in self.channel.receive(self._open_stream):
            match message:
                case Delivery(_, EngineFailure() as failure) | Answer(
                    _, _, EngineFailure() as failure
                ) if self._on_failure:
                    self._on_failure(failure)
                case Delivery(number, item):
                    self._mailboxes[number].put(item)
                    if self._mailboxes[number].outcome is not None:
                        del self._mailboxes[number]
                case Answer(number, result, None):
                    self._calls.pop(number).set_result(result)
                case Answer(number, _, error):
                    self._calls.pop(number).set_exception(error)
            # Or this frame would keep a stream alive that its reader has dropped.
            message = result = None

    def fail(self, loss: BackendLost) -> None:
        """End every call and reply, now and later."""
        with self._lock:
            self.loss = loss
            calls = self._calls
            self._calls = {}
        for answer in list(calls.values()):
            answer.set_exception(loss.again())
        while self._mailboxes:
            self._mailboxes.popitem()[1].put(loss.again())

    def _open_stream(self, reference: tuple[int, int, tuple[str, ...]]) -> Stream:
        number, prompt_tokens, unenforced = reference
        mailbox = self._mailboxes[number] = Mailbox()
        return Stream(
            mailbox, prompt_tokens, partial(self.channel.post, Cancel(number)), unenforced
        )


@dataclass(eq=False)
class WorkerBackend:
    """A `Backend` or a `Retriever`, whichever the worker has loaded."""

    client: Client
    _target: int
    name: str
    info: ModelInfo
    context_length: int
    defaults: Sampling

    def submit(
        self,
        prompts: Sequence[AnyPrompt],
        options: Options,
        n: int = 1,
        streaming: bool = True,
        begun: Sequence[Begun] = (),
    ) -> list[Stream]:
        return cast(list[Stream], self._call("submit", prompts, options, n, streaming, begun))

    def submit_turn(
        self,
        messages: list[Message],
        options: Options,
        dropped_turns: int | None,
        streaming: bool = True,
        begun: Sequence[Begun] = (),
    ) -> Turn:
        turn = self._call("submit_turn", messages, options, dropped_turns, streaming, begun)
        return cast(Turn, turn)

    def tokenize(self, prompt: AnyPrompt, options: Options) -> list[int]:
        return cast(list[int], self._call("tokenize", prompt, options))

    def encode(self, text: str) -> list[int]:
        return cast(list[int], self._call("encode", text))

    def detokenize(self, tokens: Sequence[int]) -> str:
        return cast(str, self._call("detokenize", tokens))

    def save_chat(self, path: Path, chat: SavedChat) -> None:
        self._call("save_chat", path, chat)

    def load_chat(self, path: Path) -> SavedChat:
        return cast(SavedChat, self._call("load_chat", path))

    def start(self, work: Embedding | Reranking, begun: PartlyDone | None = None) -> int:
        return cast(int, self._call("start", work, begun))

    def wait(self, ticket: int) -> Outputs:
        return cast(Outputs, self._call("wait", ticket))

    def release(self, ticket: int) -> None:
        self._call("release", ticket)

    def stats(self) -> Stats:
        return cast(Stats, self._call("stats"))

    def close(self) -> None:
        with suppress(BackendLost):
            self._call("close")

    def _call(self, method: str, *arguments: object) -> object:
        return self.client.ask(self._target, method, *arguments).result()
