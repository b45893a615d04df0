"""Ways to make a random model say something that a test can check."""

import functools
import random
import shutil
import tempfile
from pathlib import Path

from tokenizers import Tokenizer

from tests import tiny

# Bounded, so that a grammar brings even a random model to the end.
PET = {
    "type": "object",
    "properties": {"kind": {"enum": ["cat", "dog"]}, "tame": {"type": "boolean"}},
    "required": ["kind", "tame"],
    "additionalProperties": False,
}
FEED = {"name": "feed", "description": "Feed a pet.", "parameters": PET}
WALK = {"name": "walk", "description": "Walk a pet.", "parameters": PET}
END_SOON = {"logit_bias": {str(tiny.TURN_END): 100}}


@functools.cache
def tokenizer():
    with tempfile.TemporaryDirectory() as folder:
        tiny.write_tokenizer(Path(folder))
        return Tokenizer.from_file(f"{folder}/tokenizer.json")


def token(character):
    (only,) = tokenizer().encode(character).ids
    return only


def spelling(text):
    """Settings under which the reply is `text`, whose characters must all differ."""
    order = [*map(token, text), tiny.TURN_END]
    biases = {str(each): 70 * (len(order) - place) for place, each in enumerate(order)}
    return {"logit_bias": biases, "presence_penalty": 1000}


def words(count, seed):
    return " ".join(random.Random(seed).choices(tiny.WORDS.split(), k=count))


def write_thinker(checkpoint, folder):
    """A copy whose template opens a thinking block, unless told not to. It can also infill."""
    shutil.copytree(checkpoint, folder)
    opening = "{{ '<think></think>' if enable_thinking is false else '<think>' }}"
    template = tiny.CHAT_TEMPLATE.replace(
        "assistant\\n' }}{% endif", f"assistant\\n' }}}}{opening}{{% endif"
    ).replace(
        "+ (message.content or '')",
        "+ ('<think>' + message.reasoning_content + '</think>'"
        " if message.reasoning_content else '') + (message.content or '')",
    )
    (folder / "chat_template.jinja").write_text(template)
    coder = Tokenizer.from_file(str(folder / "tokenizer.json"))
    coder.add_tokens(["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"])
    coder.save(str(folder / "tokenizer.json"))
    return folder
