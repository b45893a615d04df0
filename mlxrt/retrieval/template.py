"""A text, or a query and a document, through a chat template, as sentence-transformers does it.

A chat's renderer is not used: it rewrites the messages that a template would lose, and finds
their shape by trying, while a retrieval model must get exactly the messages it was trained on.
"""

from collections.abc import Sequence
from typing import Any

from mlxrt.checkpoints import files
from mlxrt.checkpoints.recipe import Chat
from mlxrt.errors import InvalidArgument, LoadError

_ROLES = {1: ("user",), 2: ("query", "document")}  # by the number of texts
# Where no format is stated, these show that a template wants each content as a list of parts.
_SIGNS_OF_PARTS = ("content[0]", "message.content[", ".type", "'type'", '"type"')


class ChatTemplate:
    """`tokenizer` is one of transformers. A row is made of `texts_in_row` texts."""

    def __init__(self, tokenizer: Any, chat: Chat, texts_in_row: int) -> None:
        self._tokenizer = tokenizer
        self._arguments = chat.arguments
        self._roles = _ROLES[texts_in_row]
        self.source: str = tokenizer.get_chat_template(chat.arguments.get("chat_template"))
        self._wants_parts = chat.format == "structured"
        if chat.format == "auto":
            is_one_of_several = not isinstance(tokenizer.chat_template, str)
            has_signs = any(sign in self.source for sign in _SIGNS_OF_PARTS)
            self._wants_parts = is_one_of_several or has_signs

    def render(self, texts: Sequence[str], prompt: str = "", task: str | None = None) -> str:
        """The prompt is the system message. A template may treat each `task` in its own way."""
        messages = []
        if prompt:
            messages.append(self._message("system", prompt))
        for role, text in zip(self._roles, texts, strict=True):
            messages.append(self._message(role, text))
        arguments = dict(self._arguments)
        if task is not None:
            arguments.setdefault("task", task)
        try:
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **arguments))
        except Exception as error:  # A template is a program: it may raise anything.
            reason = files.one_line(error)
            raise InvalidArgument(f"the model's chat template failed: {reason}") from error

    def check(self, prompt: str) -> None:
        """Raise unless each text changes the rendering."""
        texts = ["first"] * len(self._roles)
        usual = self.render(texts, prompt)
        for index, role in enumerate(self._roles):
            changed = list(texts)
            changed[index] = "another"
            if self.render(changed, prompt) == usual:
                raise InvalidArgument(f"the model's chat template leaves out the {role}'s message")

    def shows_prompt(self) -> bool:
        texts = ["text"] * len(self._roles)
        return self.render(texts, "first") != self.render(texts, "another")

    def _message(self, role: str, text: str) -> dict[str, Any]:
        if self._wants_parts:
            return {"role": role, "content": [{"type": "text", "text": text}]}
        return {"role": role, "content": text}


def find_template(
    name: str, tokenizer: Any, chat: Chat | None, texts_in_row: int, prompt: str
) -> ChatTemplate | None:
    """The template that the checkpoint's texts go through, if any. `prompt` is its default."""
    if chat is None:
        return None
    try:
        template = ChatTemplate(tokenizer, chat, texts_in_row)
        template.check(prompt)
    except (InvalidArgument, ValueError) as error:  # The latter, if there is no template.
        if not chat.is_required:
            return None
        raise LoadError(
            f"the modality_config of {name} sends texts through its chat template, which cannot "
            f"take them ({files.one_line(error, 120)}): use the original's chat_template.jinja"
        ) from error
    return template
