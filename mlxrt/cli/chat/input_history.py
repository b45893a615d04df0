"""What was typed at the chat's prompt, for the arrow keys. It goes when its chat is deleted.

The file is prompt_toolkit's: a comment opens each entry, whose lines start with "+". Ours has the
time and then, after " in ", the chat's name. An entry may lack the name.
"""

import re
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

from prompt_toolkit.history import History

from mlxrt.cli.chat import saved
from mlxrt.system.paths import data_dir, write_atomically

_ENTRY = re.compile(r"^# (.*?)(?: in (.*))?\n((?:\+.*\n)+)", re.MULTILINE)


class _Entry(NamedTuple):
    time: str
    chat: str
    text: str

    def encode(self) -> bytes:
        heading = f"{self.time} in {self.chat}" if self.chat else self.time
        lines = "".join(f"+{line}\n" for line in self.text.split("\n"))
        return f"\n# {heading}\n{lines}".encode()


class InputHistory(History):
    """Unless it is `on_disk`, it lasts only as long as the command."""

    def __init__(self, chat_name: Callable[[], str], *, on_disk: bool) -> None:
        super().__init__()
        self._chat_name = chat_name
        self._on_disk = on_disk
        self._entries = _read() if on_disk else []

    def load_history_strings(self) -> Iterable[str]:
        return [entry.text for entry in reversed(self._entries)]

    def store_string(self, string: str) -> None:
        entry = _Entry(str(datetime.now()), self._chat_name(), string)
        self._entries.append(entry)
        if self._on_disk:
            # A full disk must not swallow the message.
            with suppress(OSError, UnicodeError), saved.history_path().open("ab") as file:
                file.write(entry.encode())

    def forget(self, chat: str, messages: Collection[str]) -> None:
        """Drop what was typed in a chat. Entries without a name are known by its `messages`."""

        def is_its(entry: _Entry) -> bool:
            if entry.chat:
                return entry.chat == chat
            typed = entry.text.strip().strip('"').strip()
            # A message has the text of its attachments before what was typed.
            return any(text == typed or text.endswith(f"\n\n{typed}") for text in messages)

        self._change(lambda entries: [entry for entry in entries if not is_its(entry)])

    def rename(self, chat: str, name: str) -> None:
        def renamed(entry: _Entry) -> _Entry:
            return entry._replace(chat=name) if entry.chat == chat else entry

        self._change(lambda entries: list(map(renamed, entries)))

    def _change(self, change: Callable[[list[_Entry]], list[_Entry]]) -> None:
        self._entries = change(self._entries)
        self._loaded = False  # prompt_toolkit asks for the entries again
        stored = _read()  # with those of other terminals
        changed = change(stored)
        if changed != stored:
            content = b"".join(entry.encode() for entry in changed)
            write_atomically(saved.history_path(), lambda path: path.write_bytes(content))


def _read() -> list[_Entry]:
    try:
        content = (data_dir() / saved.HISTORY).read_bytes().decode(errors="replace")
    except FileNotFoundError:
        return []
    return [
        _Entry(time, chat, lines[1:-1].replace("\n+", "\n"))
        for time, chat, lines in _ENTRY.findall(content)
    ]
