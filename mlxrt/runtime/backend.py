"""The `Backend` in this process."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from pathlib import Path

from mlxrt.api.backend import AnyPrompt, Message, ModelInfo, SavedChat, Turn
from mlxrt.api.checks import checked_tokens
from mlxrt.api.options import Options
from mlxrt.api.reply import Begun, Reply
from mlxrt.api.stats import Stats
from mlxrt.api.stream import Mailbox, Stream
from mlxrt.engine.loop import Engine
from mlxrt.engine.spec import RequestSpec
from mlxrt.engine.thread import engine_thread
from mlxrt.errors import GenerationError, ImageError, MlxrtError, ModelClosed
from mlxrt.memory.sequence import prefix_keys
from mlxrt.runtime import chats, warming
from mlxrt.runtime.handle import EngineHandle
from mlxrt.runtime.lifetime import Lifetime, refuse_on_engine_thread
from mlxrt.runtime.prepare import Preparer


class LocalBackend(EngineHandle):
    def __init__(
        self,
        name: str,
        info: ModelInfo,
        lifetime: Lifetime[Engine],
        preparer: Preparer,
        identity: str,
    ) -> None:
        super().__init__(lifetime, preparer, identity)
        self.name = name
        self.info = info
        self.defaults = preparer.defaults

    def submit(
        self,
        prompts: Sequence[AnyPrompt],
        options: Options,
        n: int = 1,
        streaming: bool = True,
        begun: Sequence[Begun] = (),
    ) -> list[Stream]:
        with self.lifetime.in_use():
            specs = [spec for prompt in prompts for spec in self.prepare(prompt, options, n)]
            return self.start(_as_submitted(specs, streaming, begun))

    def submit_turn(
        self,
        messages: list[Message],
        options: Options,
        dropped_turns: int | None,
        streaming: bool = True,
        begun: Sequence[Begun] = (),
    ) -> Turn:
        with self.lifetime.in_use():
            spec, dropped_turns = chats.fit(
                messages,
                lambda kept: self.prepare(kept, options)[0],
                dropped=dropped_turns,
                context=self.context_length,
                max_tokens=options.max_tokens,
            )
            keys = prefix_keys(spec.prompt.tokens, spec.mm_items, spec.adapter)
            [stream] = self.start(_as_submitted([spec], streaming, begun))
            return Turn(stream, dropped_turns, keys.tolist())

    def tokenize(self, prompt: AnyPrompt, options: Options) -> list[int]:
        with self.lifetime.in_use():
            return self._preparer.tokenize(prompt, options, sys.maxsize)[0].tokens

    def text_tokens(self, prompt: AnyPrompt, options: Options) -> list[int]:
        rendered, mm_items = self._preparer.tokenize(prompt, options, sys.maxsize)
        if mm_items:
            raise ImageError("tokens cannot carry an image: give the messages to generate")
        return rendered.tokens

    def encode(self, text: str) -> list[int]:
        return self.codec.encode(text)

    def detokenize(self, tokens: Sequence[int]) -> str:
        return self.codec.decode(checked_tokens(tokens, self.vocab_size))

    def save_chat(self, path: Path, chat: SavedChat) -> None:
        chats.save(self, path, chat)

    def load_chat(self, path: Path) -> SavedChat:
        return chats.load(self, path)

    def stats(self) -> Stats:
        with self.lifetime.in_use():
            return self.engine.stats()

    def prepare(self, prompt: AnyPrompt, options: Options, n: int = 1) -> list[RequestSpec]:
        return self._preparer.prepare(self.engine, prompt, options, n)

    def start(self, specs: Sequence[RequestSpec]) -> list[Stream]:
        """Hand requests over together, so that they share their first step."""
        refuse_on_engine_thread()
        engine_thread().check_serving()
        mailboxes = [Mailbox() for _ in specs]
        for spec, mailbox in zip(specs, mailboxes, strict=True):
            if spec.messages:
                warming.after_a_pause(mailbox, spec, self._warm)
        engine_thread().post(partial(self._submit, specs, mailboxes))
        return [
            Stream(
                mailbox, len(spec.prompt.tokens), partial(self._cancel, mailbox), spec.unenforced
            )
            for spec, mailbox in zip(specs, mailboxes, strict=True)
        ]

    def _submit(self, specs: Sequence[RequestSpec], mailboxes: Sequence[Mailbox]) -> None:
        for spec, mailbox in zip(specs, mailboxes, strict=True):
            try:
                self.engine.submit(spec, mailbox)
            except ModelClosed as error:
                mailbox.put(error)
            except Exception as error:  # nobody else would answer
                mailbox.put(GenerationError(f"the request could not start: {error!r:.300}"))

    def _warm(self, spec: RequestSpec, reply: Reply) -> None:
        with suppress(MlxrtError), self.lifetime.in_use():  # it may be closed, or the chat too long
            guess = warming.next_turn(self._preparer, spec, reply)
            self.post(lambda engine: engine.warm(guess))

    def _cancel(self, mailbox: Mailbox) -> None:
        self.post(lambda engine: engine.cancel(mailbox))


def _as_submitted(
    specs: Sequence[RequestSpec], streaming: bool, begun: Sequence[Begun]
) -> list[RequestSpec]:
    submitted = []
    for spec, own in zip_longest(specs, begun):
        options = spec.options
        if spec.choice:  # it starts from the KV of the first, which is scored
            options = replace(options, prompt_logprobs=None)
        submitted.append(replace(spec, options=options, streaming=streaming, begun=own or Begun()))
    return submitted
