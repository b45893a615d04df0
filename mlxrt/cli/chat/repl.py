"""The chat's prompt: line editing and history."""

import re
import sys
import termios
from collections.abc import Iterator
from contextlib import contextmanager

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

from mlxrt.cli import settings
from mlxrt.cli.chat import attachments, saved
from mlxrt.cli.chat.conversation import Conversation
from mlxrt.cli.chat.input_history import InputHistory
from mlxrt.cli.chat.slash_commands import COMMANDS, QUOTES, handle, recap
from mlxrt.cli.completion import matching_models
from mlxrt.errors import MlxrtError
from mlxrt.system.terminal import complain, notice

_OPEN_QUOTES = re.compile(rf"(/(set +)?system +)?{QUOTES}(?!.*{QUOTES})", re.DOTALL | re.IGNORECASE)


class _Completer(Completer):
    """Commands, the names after /model, and the paths after @."""

    def get_completions(self, document: Document, _: CompleteEvent) -> Iterator[Completion]:
        line = document.text_before_cursor
        length, words = attachments.completions(line)
        if line.startswith("/model "):
            typed = line.removeprefix("/model ")
            length = len(typed)
            words = matching_models(typed, settings.other_names)
        elif not words and line.startswith("/"):
            length = len(line)
            words = [f"/{name}" for name in COMMANDS if name.startswith(line[1:])]
        return (Completion(word, -length) for word in words)


def _history(conversation: Conversation) -> InputHistory:
    try:
        if conversation.autosave:
            saved.history_path()
        return InputHistory(lambda: conversation.name, on_disk=conversation.autosave)
    except OSError as error:
        complain(f"input history will not be kept: {error}")
        return conversation.history


@contextmanager
def _without_echo() -> Iterator[None]:
    """Keys typed ahead would move the cursor under a reply that is being redrawn."""
    before = termios.tcgetattr(sys.stdin)
    quiet = [*before[:3], before[3] & ~termios.ECHO, *before[4:]]
    termios.tcsetattr(sys.stdin, termios.TCSANOW, quiet)
    try:
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSANOW, before)


def converse(conversation: Conversation) -> None:
    conversation.history = _history(conversation)
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    in_quotes = Condition(lambda: bool(_OPEN_QUOTES.match(editor.default_buffer.text)))
    keys.add("enter", filter=in_quotes)(lambda event: event.current_buffer.insert_text("\n"))
    editor = PromptSession[str](
        [("bold ansicyan", ">>> ")],
        prompt_continuation="... ",
        history=conversation.history,
        key_bindings=keys,
        completer=_Completer(),
        complete_style=CompleteStyle.READLINE_LIKE,
        output=create_output(sys.stderr),
    )
    notice(conversation.describe())
    notice("/help lists the commands · Ctrl-D leaves")
    if conversation.has_turns:
        recap(conversation)
    with _without_echo():
        while True:
            line = ""
            try:
                handle(conversation, line := editor.prompt())
            except KeyboardInterrupt:
                notice("Stopped." if line else "Ctrl-D or /exit leaves.")
            except (MlxrtError, PermissionError) as error:
                complain(error)
            except EOFError:
                return
            if line.strip():
                notice("")
