"""The chat's prompt: line editing, history and slash commands."""

import json
import re
import shlex
import sys
import termios
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

from mlxrt.cli import saved
from mlxrt.cli.conversation import Conversation
from mlxrt.cli.files import check_image
from mlxrt.cli.options import SamplingFlags
from mlxrt.cli.terminal import complain, notice
from mlxrt.errors import InvalidArgument, MlxrtError

# A pasted path or comment starts with a slash too, but is a message.
_COMMAND = re.compile(r"/([a-z]+)(?:\s+(.*))?", re.DOTALL)


def _help(conversation: Conversation, _: str) -> None:
    for name, (_action, argument, meaning) in _COMMANDS.items():
        notice(f"{f'/{name} {argument}':<22}{meaning}")
    notice("Alt-Enter adds a line. Ctrl-C stops a reply.")


def _system(conversation: Conversation, text: str) -> None:
    if text:
        conversation.chat.system = None if text == "-" else text
        conversation.changed()
    notice(f"System prompt: {conversation.chat.system or '(none)'}")


def _set(conversation: Conversation, text: str) -> None:
    settings = list(asdict(SamplingFlags()))
    if text:
        name, _, word = text.replace("=", " ").partition(" ")
        name = "temperature" if name == "temp" else name.replace("-", "_")
        if name not in settings:
            raise InvalidArgument(f"{name!r} is not a setting; they are {', '.join(settings)}")
        value = _parse_setting(word.strip())
        SamplingFlags(**{name: value}).keywords()
        if name == "reasoning" and value and not conversation.backend.info.reasoning:
            raise InvalidArgument(f"{conversation.backend.name} does not reason")
        conversation.options[name] = value
        settings = [name]
    for name in settings:
        value = conversation.options.get(name)
        value = getattr(conversation.backend.defaults, name, None) if value is None else value
        notice(f"{name} = {'default' if value is None else json.dumps(value)}")


def _parse_setting(word: str) -> Any:
    words = {"default": None, "on": True, "true": True, "off": False, "false": False}
    if word.lower() in words:
        return words[word.lower()]
    for number in (int, float):
        with suppress(ValueError):
            return number(word)
    raise InvalidArgument("write /set NAME VALUE, with a number, on, off or default")


def _undo(conversation: Conversation, _: str) -> None:
    if conversation.chat.undo() is None:
        raise InvalidArgument("there is no turn to undo")
    conversation.changed()
    notice("Removed the last turn.")


def _clear(conversation: Conversation, _: str) -> None:
    conversation.clear()
    notice("Started a new chat.")


def _image(conversation: Conversation, text: str) -> None:
    if not conversation.backend.info.vision:
        raise InvalidArgument(f"{conversation.backend.name} cannot see images; use a vision model")
    if not text:
        raise InvalidArgument("write /image PATH")
    paths = [text]
    with suppress(ValueError):
        if re.search(r"^['\"]|\\", text):  # Files dragged onto a terminal arrive quoted.
            paths = shlex.split(text)
    conversation.images += [check_image(Path(path)) for path in paths]
    notice(f"{len(conversation.images)} image(s) will go with your next message.")


def _save(conversation: Conversation, name: str) -> None:
    conversation.save_as(name or None)
    notice(f"Saved as {conversation.name}.")


def _load(conversation: Conversation, name: str) -> None:
    if name:
        conversation.open(name)
        _recap(conversation)
    else:
        notice("\n".join(saved.names()[:20]) or "There are no saved chats yet.")


def _fork(conversation: Conversation, name: str) -> None:
    original = conversation.name
    conversation.fork(name or None)
    notice(f"Now in {conversation.name}. /load {original} goes back.")


def _exit(conversation: Conversation, _: str) -> None:
    raise EOFError


_COMMANDS: dict[str, tuple[Callable[[Conversation, str], None], str, str]] = {
    "help": (_help, "", "List the commands"),
    "system": (_system, "[TEXT]", "Show or set the system prompt; - removes it"),
    "set": (_set, "[NAME VALUE]", "Show or change settings, like /set temperature 0.7"),
    "undo": (_undo, "", "Remove the last turn"),
    "retry": (lambda conversation, _: conversation.retry(), "", "Answer the last message again"),
    "clear": (_clear, "", "Start a new chat with the same system prompt"),
    "image": (_image, "PATH", "Attach an image to the next message"),
    "save": (_save, "[NAME]", "Save the chat with its KV cache"),
    "load": (_load, "[NAME]", "List the saved chats, or open one"),
    "fork": (_fork, "[NAME]", "Keep this chat as it is, and go on in a copy"),
    "exit": (_exit, "", "Leave (also Ctrl-D)"),
}


def handle(conversation: Conversation, line: str) -> None:
    """Run a command or send a message. Raises EOFError to leave."""
    if command := _COMMAND.fullmatch(line.rstrip()):
        if command[1] not in _COMMANDS:
            raise InvalidArgument(f"/{command[1]} is not a command; /help lists them")
        action, argument, _ = _COMMANDS[command[1]]
        if command[2] and not argument:
            raise InvalidArgument(f"/{command[1]} takes nothing after it")
        action(conversation, command[2] or "")
    elif line.strip():
        conversation.send(line)


def _recap(conversation: Conversation) -> None:
    turns = [message for message in conversation.chat.messages if message["role"] != "system"]
    notice(f"Opened {conversation.name}: {len(turns)} messages.")
    for message in turns[-2:]:
        content = message.get("content") or ""
        if not isinstance(content, str):
            content = " ".join(part.get("text", "[image]") for part in content)
        notice(f"{message['role']}: {textwrap.shorten(content, 300, placeholder=' …')}")


class _History(FileHistory):
    def store_string(self, string: str) -> None:
        with suppress(OSError, UnicodeError):  # A full disk must not swallow the message.
            super().store_string(string)


def _history(on_disk: bool) -> History:
    try:
        return _History(saved.history_path()) if on_disk else InMemoryHistory()
    except OSError as error:
        complain(f"input history will not be kept: {error}")
        return InMemoryHistory()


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
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    editor = PromptSession[str](
        [("bold ansicyan", ">>> ")],
        prompt_continuation="... ",
        history=_history(conversation.autosave),
        key_bindings=keys,
        completer=WordCompleter([f"/{name}" for name in _COMMANDS], sentence=True),
        complete_style=CompleteStyle.READLINE_LIKE,
        output=create_output(sys.stderr),
    )
    notice(f"{conversation.backend.name} · /help lists the commands · Ctrl-D leaves")
    if conversation.has_turns:
        _recap(conversation)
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
