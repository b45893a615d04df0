"""A chat at the terminal: its turns, and the file that follows them."""

import sys
from pathlib import Path
from typing import Any

from mlxrt.api.backend import Backend
from mlxrt.api.defaults import with_defaults
from mlxrt.api.options import Options
from mlxrt.chat import Chat
from mlxrt.cli.chat import saved
from mlxrt.cli.chat.input_history import InputHistory
from mlxrt.cli.opening import ModelSlot, Opened
from mlxrt.cli.reply import PlainWriter, TextWriter, describe_sampling, show, summarise
from mlxrt.errors import InvalidArgument, StorageError
from mlxrt.system.terminal import complain, notice


class Conversation:
    def __init__(
        self,
        backend: Backend,
        options: dict[str, Any],
        *,
        autosave: bool,
        markdown: bool,
        slot: ModelSlot | None = None,
    ) -> None:
        self.backend = backend
        self.options = options
        self.defaults: dict[str, Any] = {}  # For the options that are None or absent.
        self.default_system: str | None = None  # From the settings for this model.
        self.autosave = autosave
        self._slot = slot
        self.chat = Chat(backend, None, (), {})
        self.name = saved.fresh_name()
        self.history = InputHistory(lambda: self.name, on_disk=False)
        self.images: list[Path] = []  # For the next message.
        self._markdown = markdown and sys.stdout.isatty()
        self._unsaved = False
        self._saved_at: int | None = None

    def setting(self, name: str) -> Any:
        keywords = self._keywords()
        sampling = Options.of(keywords).sampling.completed(self.backend.defaults)
        return keywords.get(name, getattr(sampling, name, None))

    @property
    def _model_name(self) -> str:
        return self._slot.name if self._slot else self.backend.name

    def describe(self) -> str:
        return f"{self._model_name} · {describe_sampling(self.backend, self._keywords())}"

    def switch(self, model: str) -> None:
        """Go on with another model. If it cannot be loaded, the present one stays."""
        assert self._slot is not None
        try:
            self._use(self._slot.open(model))
        finally:
            if self._slot.is_empty:
                self._use(self._slot.open(self._model_name))
        self.changed()

    def _use(self, opened: Opened) -> None:
        self.backend = opened.backend
        self.defaults = opened.defaults_under(self.options)
        self.chat = Chat(self.backend, None, self.chat.messages, {})
        if self.chat.system == self.default_system:  # The user's own stays.
            self.chat.system = opened.system
        self.default_system = opened.system
        if self.options.get("reasoning") and not self.backend.info.reasoning:
            del self.options["reasoning"]
            notice(f"{self.backend.name} does not reason.")

    def _keywords(self) -> dict[str, Any]:
        return with_defaults(self.options, self.defaults)

    def send(self, content: Any) -> None:
        """One turn. Ctrl-C passes through, and the reply is kept as far as it got."""
        dropped = self.chat.dropped_turns
        try:
            images = self.images
            self.images = []
            stream = self.chat.stream(
                content,
                images=images or None,
                return_progress=sys.stderr.isatty(),
                **self._keywords(),
            )
            if self.chat.dropped_turns > dropped:
                count = self.chat.dropped_turns
                notice(f"The context is full: dropped the oldest {count} turn(s) from the prompt.")
            reply = show(stream, self._writer())
            summarise(reply, self.backend, self.setting("max_tokens"))
        finally:
            self.changed()

    def retry(self) -> None:
        before = self.chat.fork()
        message = self.chat.undo()
        if message is None:
            raise InvalidArgument("there is no turn to retry")
        length = len(self.chat.messages)
        try:
            self.send(message["content"])
        finally:
            if len(self.chat.messages) == length:  # The new turn failed: keep the old one.
                self.chat = before
                self.changed()

    def changed(self) -> None:
        """Save the messages. A failure is reported, and the chat goes on."""
        if self.autosave and (self.has_turns or self._saved_at is not None):
            self._unsaved = True
            try:
                self.save(kv=False)
            except StorageError as error:
                complain(f"the chat was not saved: {error}")

    @property
    def has_turns(self) -> bool:
        return any(message["role"] != "system" for message in self.chat.messages)

    def save(self, name: str | None = None, *, kv: bool) -> None:
        """Save, and from now on follow `name` if one is given. No other chat is overwritten."""
        try:
            if name is not None and name != self.name:
                saved.check_free(name)
            elif self._modified(self.name) in (self._saved_at, None):
                name = self.name
            else:
                name = saved.fresh_name()
                notice(f"Another program changed {self.name}; this chat goes on as {name}.")
            path = saved.chat_path(name)
            saved.make_folder(path.parent)
            saved.remember_model(name, self._model_name)
            saved.remember_adapter(name, self._slot.adapter if self._slot else saved.AdapterNote())
            self.chat.save(path, kv=kv)
        except OSError as error:
            raise StorageError(str(error)) from error
        self.name = name
        self._saved_at = self._modified(name)
        self._unsaved = False

    def save_as(self, name: str | None) -> None:
        """Save with KV. A name that the user chose replaces one that was made up."""
        old = self.name
        saved_at = self._saved_at
        self.save(name, kv=True)
        if old != self.name:
            self.history.rename(old, self.name)
        if old != self.name and saved.is_fresh(old) and self._modified(old) == saved_at:
            saved.delete(old)

    def open(self, name: str) -> None:
        if self._unsaved:
            self.save(kv=False)  # If this fails again, stay: nothing else holds these turns.
        self.chat = Chat._load(self.backend, saved.chat_path(saved.find(name)), {})
        self.name = name
        self._saved_at = self._modified(name)

    def fork(self, name: str | None) -> None:
        """Leave the present file as it stands, and go on in a new one."""
        name = saved.check_free(name or saved.fresh_name())
        if self._unsaved or self._saved_at is None or not self.autosave:
            self.save(kv=False)
        self.save(name, kv=False)

    def clear(self) -> None:
        self.chat.clear()
        self.name = saved.fresh_name()
        self._saved_at = None
        self._unsaved = False
        self.images = []

    def _writer(self) -> TextWriter:
        if not self._markdown:
            return PlainWriter(sys.stdout)
        from mlxrt.cli.chat.markdown import MarkdownWriter

        return MarkdownWriter(sys.stdout)

    @staticmethod
    def _modified(name: str) -> int | None:
        path = saved.chat_path(name)
        return path.stat().st_mtime_ns if path.exists() else None
