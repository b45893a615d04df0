"""What a line typed into the chat does: a slash command, or else a message."""

import json
import re
import shlex
import textwrap
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from mlxrt.api.backend import Message
from mlxrt.api.checks import checked_path
from mlxrt.checkpoints import names
from mlxrt.cli.arguments import check_image
from mlxrt.cli.chat import saved
from mlxrt.cli.chat.attachments import attach
from mlxrt.cli.chat.conversation import Conversation
from mlxrt.cli.options import SamplingFlags
from mlxrt.errors import InvalidArgument, StorageError
from mlxrt.system.terminal import notice

QUOTES = '"""'
# A pasted path or comment starts with a slash too, but is a message.
_COMMAND = re.compile(r"/([A-Za-z]+|\?)(?:\s+(.*))?", re.DOTALL)
_LISTED = 20
# Ollama's spellings.
_OTHER_COMMANDS = {"?": "help", "bye": "exit", "quit": "exit", "show": "set"}
_OTHER_NAMES = {
    "temp": "temperature",
    "num_predict": "max_tokens",
    "repeat_penalty": "repetition_penalty",
}
_OTHER_SETTINGS = {
    "think": "reasoning on",
    "nothink": "reasoning off",
    "parameters": "",
    "num_predict -1": "max_tokens default",
}


def _help(conversation: Conversation, _: str) -> None:
    for name, (_action, argument, meaning) in COMMANDS.items():
        notice(f"{f'/{name} {argument}':<22}{meaning}")
    notice(f"@FILE attaches a file. Alt-Enter or {QUOTES} adds lines. Ctrl-C stops a reply.")


def _system(conversation: Conversation, text: str) -> None:
    if text:
        conversation.chat.system = None if text == "-" else _unquoted(text)
        conversation.changed()
    notice(f"System prompt: {conversation.chat.system or '(none)'}")


def _set(conversation: Conversation, text: str) -> None:
    system = re.fullmatch(r"system(?:\s+(.*))?", text, re.DOTALL | re.IGNORECASE)
    if system:
        return _system(conversation, re.sub(r'^"([^"]+)"$', r"\1", system[1] or ""))
    settings = list(SamplingFlags.flags)
    text = " ".join(text.lower().replace("=", " ").split()).removeprefix("parameter ")
    text = _OTHER_SETTINGS.get(text, text)
    if text:
        name, _, word = text.partition(" ")
        name = _OTHER_NAMES.get(name, name.replace("-", "_"))
        if name == "num_ctx":
            raise InvalidArgument("the context's length is set at the start, with --max-context")
        if name not in settings:
            raise InvalidArgument(f"{name!r} is not a setting; they are {', '.join(settings)}")
        value = _parse_setting(word)
        SamplingFlags(**{name: value}).keywords()
        if name == "reasoning" and value and not conversation.backend.info.reasoning:
            raise InvalidArgument(f"{conversation.backend.name} does not reason")
        conversation.options[name] = value
        settings = [name]
    for name in settings:
        value = conversation.setting(name)
        notice(f"{name} = {'default' if value is None else json.dumps(value)}")
    return None


def _parse_setting(word: str) -> Any:
    words = {"default": None, "on": True, "true": True, "off": False, "false": False}
    if word in words:
        return words[word]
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


def _model(conversation: Conversation, name: str) -> None:
    if name:
        conversation.switch(name)
    notice(conversation.describe())
    if not name:
        notice(f"On disk: {', '.join(names.downloaded()) or 'no models'}")


def _save(conversation: Conversation, name: str) -> None:
    conversation.save_as(name or None)
    notice(f"Saved as {conversation.name}.")


def _load(conversation: Conversation, name: str) -> None:
    if name:
        conversation.open(saved.find(name))
        recap(conversation)
        return
    listed = (known := saved.names())[:_LISTED]
    for each in listed:
        changed = time.localtime(saved.chat_path(each).stat().st_mtime)
        date = time.strftime("%Y-%m-%d %H:%M", changed)
        notice(f"{each:<{max(map(len, listed))}}  {date}  {_title(each)}")
    older = f" {len(known) - _LISTED} more are older." if len(known) > _LISTED else ""
    notice(f"/load NAME opens one.{older}" if known else "There are no saved chats yet.")


def _questions(name: str) -> list[str]:
    """What the user said in a saved chat. No image or KV is read for it."""
    from mlxrt.kv.disk.file_format import StoredFile
    from mlxrt.runtime.chat_file import KIND, entries_in

    messages = entries_in(StoredFile(saved.chat_path(name), KIND))
    return [_text(message) for message in messages if message.get("role") == "user"]


def _title(name: str) -> str:
    try:
        first = next(iter(_questions(name)), "")
    except StorageError:
        return "(cannot be read)"
    title = " ".join(first[:1000].split())
    return title if len(title) <= 40 else f"{title[:39]}…"


def _fork(conversation: Conversation, name: str) -> None:
    original = conversation.name
    conversation.fork(name or None)
    notice(f"Now in {conversation.name}. /load {original} goes back.")


def _export(conversation: Conversation, name: str) -> None:
    if not conversation.has_turns:
        raise InvalidArgument("there is nothing to export yet")
    path = checked_path(name.strip("'\"") or f"{conversation.name}.md")
    turns = (f"## {m['role'].title()}\n\n{_text(m)}\n" for m in conversation.chat.messages)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write("\n".join(turns))
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror}") from None
    notice(f"Wrote {path.resolve()}.")


def _delete(conversation: Conversation, name: str) -> None:
    if not name:
        raise InvalidArgument(f"write /delete NAME; this chat is {conversation.name}")
    try:
        questions = _questions(saved.find(name))
    except StorageError:  # a damaged chat can be deleted too
        questions = []
    typed = [question.replace("[image] ", "").strip() for question in questions]
    conversation.history.forget(saved.find(name), typed)
    saved.delete(name)
    notice(f"Deleted {name}.")
    if name == conversation.name:
        _clear(conversation, "")


def _exit(conversation: Conversation, _: str) -> None:
    raise EOFError


COMMANDS: dict[str, tuple[Callable[[Conversation, str], None], str, str]] = {
    "help": (_help, "", "List the commands"),
    "system": (_system, "[TEXT]", "Show or set the system prompt; - removes it"),
    "set": (_set, "[NAME VALUE]", "Show or change settings, like /set temperature 0.7"),
    "undo": (_undo, "", "Remove the last turn"),
    "retry": (lambda conversation, _: conversation.retry(), "", "Answer the last message again"),
    "clear": (_clear, "", "Start a new chat with the same system prompt"),
    "image": (_image, "PATH", "Attach an image to the next message"),
    "model": (_model, "[NAME]", "Show the model, or go on with another"),
    "save": (_save, "[NAME]", "Name the chat, and save a local model's KV cache with it"),
    "load": (_load, "[NAME]", "List the saved chats, or open one"),
    "fork": (_fork, "[NAME]", "Keep this chat as it is, and go on in a copy"),
    "export": (_export, "[FILE]", "Write the chat as Markdown"),
    "delete": (_delete, "NAME", "Delete a saved chat"),
    "exit": (_exit, "", "Leave (also Ctrl-D)"),
}


def handle(conversation: Conversation, line: str) -> None:
    """Run a command or send a message. Raises EOFError to leave."""
    command = _COMMAND.fullmatch(line.rstrip())
    if command:
        name = _OTHER_COMMANDS.get(command[1].lower(), command[1].lower())
        if name in COMMANDS:
            action, argument, _ = COMMANDS[name]
            if command[2] and not argument and name != "help":
                raise InvalidArgument(f"/{name} takes nothing after it")
            action(conversation, command[2] or "")
            return
        if command[1].islower():  # /Users is a folder
            raise InvalidArgument(f"/{name} is not a command; /help lists them")
    if (text := _unquoted(line)).strip():
        model = conversation.backend
        text, images = attach(text, context_length=model.context_length, vision=model.info.vision)
        conversation.images += images
        conversation.send(text)


def _unquoted(text: str) -> str:
    parts = text.rstrip().split(QUOTES)
    return parts[1].strip("\n") if len(parts) == 3 and not parts[0] + parts[2] else text


def _text(message: Message) -> str:
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return " ".join(part.get("text", "[image]") for part in content)


def recap(conversation: Conversation) -> None:
    turns = [message for message in conversation.chat.messages if message["role"] != "system"]
    notice(f"Opened {conversation.name}: {len(turns)} messages.")
    for message in turns[-2:]:
        notice(f"{message['role']}: {textwrap.shorten(_text(message), 300, placeholder=' …')}")
