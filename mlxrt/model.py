"""`load`, and the `Model` that it gives."""

import asyncio
import copy
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, ParamSpec, Protocol, Self, Unpack, overload

from mlxrt import session
from mlxrt.api.backend import ModelInfo, PromptLike
from mlxrt.api.checks import checked_count, checked_path
from mlxrt.api.keywords import Keywords
from mlxrt.api.load_options import LoadOptions
from mlxrt.api.messages import with_system
from mlxrt.api.options import ROWS, Options
from mlxrt.api.reply import Reply
from mlxrt.api.sampling import Sampling
from mlxrt.api.stats import Stats
from mlxrt.api.stream import Stream, replies_to
from mlxrt.api.table import check_names, rows_of
from mlxrt.chat import Chat
from mlxrt.errors import InvalidArgument, MlxrtError
from mlxrt.loading.adapters import choose as choose_adapter
from mlxrt.runtime import many, saving, scoring
from mlxrt.runtime.backend import LocalBackend
from mlxrt.runtime.build import build
from mlxrt.runtime.spans import Span
from mlxrt.session import DecodeInput, Session
from mlxrt.speculation.strategy import Strategy

P = ParamSpec("P")


class _Load(Protocol[P]):
    def __call__(self, model: str | Path, *args: P.args, **options: P.kwargs) -> "Model": ...


def _taking(table: Callable[P, object]) -> Callable[[Any], _Load[P]]:
    """Show the table's rows as a function's keywords, to type checkers and to `help`."""

    def decorate(function: Any) -> Any:
        signature = inspect.signature(function)
        keywords = [
            each.replace(annotation=each.empty)
            for each in inspect.signature(table).parameters.values()
        ]
        function.__signature__ = signature.replace(
            parameters=[signature.parameters["model"], *keywords]
        )
        return function

    return decorate


@_taking(LoadOptions)
def load(model: str | Path, **options: Any) -> "Model":
    """Load a hub id or a folder. Limits are in bytes; docs/python.md describes each option."""
    check_names(options, rows_of(LoadOptions))
    return Model(build(model, LoadOptions(**options)))


class Model:
    """A loaded model. Any thread may use it, and all of them share its forward passes."""

    def __init__(self, backend: LocalBackend) -> None:
        self.name = backend.name
        self.info: ModelInfo = backend.info
        self._backend = backend

    @property
    def context_length(self) -> int:
        return self._backend.context_length

    @property
    def defaults(self) -> Sampling:
        """How a request that gives no sampling settings is sampled."""
        return Sampling().completed(self._backend.defaults)

    @cached_property
    def tokenizer(self) -> Any:
        """That of transformers. It is a copy, so that nothing done with it changes a reply."""
        return copy.deepcopy(self._backend.codec.hf_tokenizer)

    def generate(
        self, prompt: PromptLike, *, system: str | None = None, **options: Unpack[Keywords]
    ) -> Reply:
        """Answer a user turn, a list of messages or a list of token ids."""
        return self.stream(prompt, system=system, **options).result()

    async def agenerate(
        self, prompt: PromptLike, *, system: str | None = None, **options: Unpack[Keywords]
    ) -> Reply:
        return (await replies_to(lambda: [self.stream(prompt, system=system, **options)]))[0]

    def stream(
        self, prompt: PromptLike, *, system: str | None = None, **options: Unpack[Keywords]
    ) -> Stream:
        """Start a reply, and give it in chunks as it comes."""
        check_names(options, ROWS)  # or `n` would reach the call below
        return self.stream_choices(prompt, 1, system=system, **options)[0]

    def stream_choices(
        self, prompt: PromptLike, n: int, *, system: str | None = None, **options: Unpack[Keywords]
    ) -> list[Stream]:
        """Start `n` replies to one prompt, which is prefilled once."""
        prompt = _under(system, prompt, options)
        specs = self._backend.prepare(prompt, Options.of(options), checked_count("n", n, 1))
        return self._backend.start(specs)

    @overload
    def generate_many(
        self,
        prompts: Iterable[PromptLike],
        *,
        system: str | None = None,
        row_options: Iterable[Mapping[str, Any]] | None = None,
        return_errors: Literal[False] = False,
        progress: bool = False,
        **options: Unpack[Keywords],
    ) -> list[Reply]: ...

    @overload
    def generate_many(
        self,
        prompts: Iterable[PromptLike],
        *,
        system: str | None = None,
        row_options: Iterable[Mapping[str, Any]] | None = None,
        return_errors: bool,
        progress: bool = False,
        **options: Unpack[Keywords],
    ) -> list[Reply | MlxrtError]: ...

    def generate_many(
        self,
        prompts: Iterable[PromptLike],
        *,
        row_options: Iterable[Mapping[str, Any]] | None = None,
        return_errors: bool = False,
        progress: bool = False,
        **options: Any,
    ) -> Sequence[Reply | MlxrtError]:
        """Answer all the prompts in shared passes. docs/data.md says what a failed row does."""
        rows = many.rows_of(prompts, row_options)
        return many.generate(self._backend, rows, options, return_errors, progress)

    def score(
        self,
        prompt: PromptLike,
        continuations: Iterable[scoring.Continuation],
        *,
        system: str | None = None,
        **options: Unpack[Keywords],
    ) -> list[float]:
        """Each continuation's log-probability after the prompt, which is prefilled once."""
        prompt = _under(system, prompt, options)
        started = scoring.start(self._backend, prompt, continuations, options)
        with ExitStack() as streams:
            return scoring.totals(s.result() for s in list(map(streams.enter_context, started)))

    async def ascore(
        self,
        prompt: PromptLike,
        continuations: Iterable[scoring.Continuation],
        *,
        system: str | None = None,
        **options: Unpack[Keywords],
    ) -> list[float]:
        prompt = _under(system, prompt, options)
        start = partial(scoring.start, self._backend, prompt, continuations, options)
        return scoring.totals(await replies_to(start))

    def chat(
        self,
        system: str | None = None,
        messages: Sequence[Mapping[str, Any]] | None = None,
        **options: Unpack[Keywords],
    ) -> Chat:
        """Begin a conversation. `options` apply to each of its turns."""
        return Chat(self._backend, system, messages or (), options)

    def load_chat(self, path: str | Path, **options: Unpack[Keywords]) -> Chat:
        """Open a chat saved by any model."""
        return Chat._load(self._backend, checked_path(path), options)

    def encode(self, text: str) -> list[int]:
        """Tokens for raw text, with no chat template."""
        return self._backend.encode(text)

    def detokenize(self, tokens: Sequence[int]) -> str:
        return self._backend.detokenize(tokens)

    def tokenize(
        self, prompt: PromptLike, *, system: str | None = None, **options: Unpack[Keywords]
    ) -> list[int]:
        """The tokens that `generate` would run, for `prefill`."""
        return self._backend.text_tokens(_under(system, prompt, options), Options.of(options))

    def count_tokens(
        self, prompt: PromptLike, *, system: str | None = None, **options: Unpack[Keywords]
    ) -> int:
        """The length of the prompt that `generate` would run."""
        return len(self._backend.tokenize(_under(system, prompt, options), Options.of(options)))

    def session(self, *, adapter: str | None = None, taps: Sequence[int] = ()) -> Session:
        """`taps` are the layers whose output `pending.hidden` gives."""
        packed = self._backend.engine.packed
        chosen = choose_adapter(packed.adapters, adapter)
        if not isinstance(taps, list | tuple):
            raise InvalidArgument("taps must be a list of layer numbers")
        layers = tuple(checked_count("a tap", tap, 0, packed.layer_count - 1) for tap in taps)
        state = self._backend.call(lambda engine: engine.sessions.open(adapter=chosen, taps=layers))
        return Session(self._backend, state)

    def load_session(self, path: str | Path) -> Session:
        return Session(self._backend, saving.load_session(self._backend, checked_path(path)))

    def prefill(
        self,
        chunks: Mapping[Session, Sequence[int]],
        spans: Mapping[Session, Sequence[Span]] | None = None,
    ) -> None:
        """Append tokens to each session, in shared passes."""
        session.prefill(self._backend, chunks, spans or {})

    def decode(self, rows: Iterable[DecodeInput]) -> list[int]:
        """Sample a token for each row and feed them all, in one pass. All or nothing."""
        return session.decode(self._backend, rows)

    def register_strategy(self, strategy: Strategy) -> None:
        """Add a way to draft tokens."""
        self._backend.call(lambda engine: engine.register(strategy))

    def stats(self) -> Stats:
        return self._backend.stats()

    def close(self) -> None:
        """End the requests in flight with an error, and give all memory back."""
        self._backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    def __repr__(self) -> str:
        return f"<mlxrt.Model {self.name}>"


def _under(system: str | None, prompt: Any, options: Mapping[str, object]) -> Any:
    messages = with_system(prompt, system, raw=options.get("raw"))
    if system is not None and messages is prompt:
        raise InvalidArgument("the messages have a system prompt already: leave out system=")
    return messages
