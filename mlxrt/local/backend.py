"""The engine as seen from any thread. Slow preparation happens here, on the caller's."""

import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from mlxrt.api.options import Options, checked_tokens
from mlxrt.api.stream import Mailbox, Stream
from mlxrt.engine.core import Engine
from mlxrt.engine.spec import RequestSpec
from mlxrt.engine.thread import engine_thread
from mlxrt.errors import ContextOverflow, GenerationError, ImageError, InvalidArgument, ModelClosed
from mlxrt.sampling.grammar import Constraint, Grammars
from mlxrt.sampling.settings import Sampling
from mlxrt.text.codec import Codec
from mlxrt.text.prompt import Prompt
from mlxrt.vision.insert import Insert

if TYPE_CHECKING:
    from mlxrt.vision.model import Vision

T = TypeVar("T")
PromptLike = str | Sequence[Mapping[str, Any]] | Sequence[int]


class LocalBackend:
    """Shared by a model and its chats, streams and sessions; the engine closes when all are gone.

    `identity` names everything that KV depends on besides its tokens.
    """

    def __init__(
        self,
        engine: Engine,
        codec: Codec,
        vision: "Vision | ImageError",
        defaults: Sampling,
        context_length: int,
        identity: str,
        shut_down: Callable[[], None],
    ) -> None:
        self.codec = codec
        self.defaults = defaults
        self.context_length = context_length
        self.identity = identity
        self.vocab_size = engine.packed.vocab_size
        self.grammars = Grammars(codec.hf_tokenizer, self.vocab_size, codec.end_tokens)
        self._engine: Engine | None = engine
        self._vision = vision
        self._closing = threading.Lock()
        self._shut_down = weakref.finalize(self, engine_thread().post, shut_down)
        self._shut_down.atexit = False

    @property
    def engine(self) -> Engine:
        if (engine := self._engine) is None:
            raise ModelClosed("the model is closed")
        return engine

    def call(self, work: Callable[[Engine], T]) -> T:
        """Run `work` on the owning thread, between steps, and wait for it."""
        _refuse_on_engine_thread()
        return engine_thread().call(lambda: self.engine.attempt(partial(work, self.engine)))

    def call_if_open(self, work: Callable[[Engine], object]) -> None:
        engine_thread().call_unless_exiting(lambda: self._engine and work(self._engine))

    def post(self, work: Callable[[Engine], object]) -> None:
        """Queue `work`, unless the model closes first."""
        engine_thread().post(lambda: self._engine and work(self._engine))

    def close(self) -> None:
        _refuse_on_engine_thread()
        with self._closing:
            if self._engine:
                engine_thread().call_unless_exiting(self._let_go)
                self._shut_down()
                engine_thread().call_unless_exiting(lambda: None)  # wait for it

    def settings(self, sampling: Sampling) -> Sampling:
        settings = sampling.over(self.defaults)
        settings.check_vocab(self.vocab_size)
        return settings

    def tokenize(
        self, prompt: PromptLike, options: Options, limit: int
    ) -> tuple[Prompt, list[Insert]]:
        if options.images:
            self._require_vision()
            prompt = _with_images(prompt, options)
        try:
            rendered = self.codec.prompt(
                prompt.tolist() if hasattr(prompt, "tolist") else prompt,
                limit=limit,
                raw=options.raw,
                tools=options.tools,
                tool_choice=options.tool_choice,
                parallel_tool_calls=options.parallel_tool_calls,
                reasoning=options.reasoning,
                continue_final_message=options.continue_final_message,
                chat_template_kwargs=options.chat_template_kwargs,
            )
        except ImageError:
            self._require_vision()  # a model that cannot see has the better explanation
            raise
        if not rendered.images:
            return rendered, []
        return self._require_vision().place(rendered, splitting=options.image_splitting)

    def prepare(self, prompt: PromptLike, options: Options, count: int = 1) -> list[RequestSpec]:
        """Check everything that can be checked, and make `count` requests for one prompt."""
        engine, sampling = self.engine, self.settings(options.sampling)
        constraint = Constraint.of(
            schema=options.schema,
            regex=options.regex,
            grammar=options.grammar,
            choices=options.choices,
        )
        rendered, inserts = self.tokenize(prompt, options, self.context_length)
        if (room := self.context_length - len(rendered.tokens)) < 0:
            raise ContextOverflow(len(rendered.tokens), self.context_length)
        rendered = replace(rendered, tokens=checked_tokens(rendered.tokens, self.vocab_size))
        matcher = self.grammars.matcher(constraint, rendered.frame(constraint is not None))
        specs = [
            RequestSpec(
                prompt=rendered,
                inserts=inserts,
                options=options,
                sampling=sampling,
                max_tokens=room if options.max_tokens is None else min(options.max_tokens, room),
                constraint=constraint,
                matcher=matcher and matcher.clone(),
                reader=self.codec.reader(rendered, stop=options.stop, constrained=bool(constraint)),
                drafting=engine.speculator.admit(
                    sampling,
                    constrained=matcher is not None,
                    speculation=options.speculation,
                    min_exactness=options.min_exactness,
                    certificate=options.certificate,
                ),
                choice=choice,
            )
            for choice in range(count)
        ]
        if refusal := engine.admission.refusal(specs[0]):
            raise refusal
        return specs

    def submit(self, specs: Sequence[RequestSpec]) -> list[Stream]:
        """Hand requests over together, so that they share their first step."""
        _refuse_on_engine_thread()
        engine_thread().check_serving()
        mailboxes = [Mailbox() for _ in specs]
        engine_thread().post(partial(self._submit, specs, mailboxes))
        return [
            Stream(mailbox, len(spec.prompt.tokens), partial(self._cancel, mailbox))
            for spec, mailbox in zip(specs, mailboxes, strict=True)
        ]

    def _require_vision(self) -> "Vision":
        if isinstance(self._vision, ImageError):
            raise ImageError(*self._vision.args)
        return self._vision

    def _submit(self, specs: Sequence[RequestSpec], mailboxes: Sequence[Mailbox]) -> None:
        for spec, mailbox in zip(specs, mailboxes, strict=True):
            try:
                self.engine.submit(spec, mailbox)
            except ModelClosed as error:
                mailbox.put(error)
            except Exception as error:  # nobody else would answer
                mailbox.put(GenerationError(f"the request could not start: {error!r:.300}"))

    def _cancel(self, mailbox: Mailbox) -> None:
        self.post(lambda engine: engine.cancel(mailbox))

    def _let_go(self) -> None:
        self._engine, self._vision = None, ImageError("the model is closed")


def _refuse_on_engine_thread() -> None:
    if engine_thread().is_current:
        raise InvalidArgument(
            "a sampler or strategy cannot call the model: it would wait for itself"
        )


def _with_images(prompt: PromptLike, options: Options) -> list[Any]:
    """Put `images=` in front of the text of the last user message."""
    messages: list[Any] = [{"role": "user", "content": prompt}]
    if isinstance(prompt, list | tuple):
        messages = list(prompt)
    turns = [
        i for i, m in enumerate(messages) if isinstance(m, Mapping) and m.get("role") == "user"
    ]
    if options.raw or not turns:
        raise ImageError("images= needs a user message to go with, not raw text or token ids")
    message = messages[turns[-1]]
    messages[turns[-1]] = {
        **message,
        "content": with_images(message.get("content"), options.images),
    }
    return messages


def with_images(content: object, images: Sequence[object]) -> list[object]:
    parts = content if isinstance(content, list) else [{"type": "text", "text": content or ""}]
    return [*({"type": "image", "image": image} for image in images), *parts]
