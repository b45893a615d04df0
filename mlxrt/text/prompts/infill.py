"""Fill in the middle: a prompt for the gap in a file, from the tokenizer's own tokens."""

from typing import Any

from mlxrt.api.types import Gap
from mlxrt.errors import InvalidArgument
from mlxrt.text.prompts.prompt import Prompt
from mlxrt.text.vocabulary import Vocabulary

# Each family's tokens, in the order in which it was trained to see them and the two texts.
_LAYOUTS = [
    layout.split()
    for layout in (
        "<|fim_prefix|> PREFIX <|fim_suffix|> SUFFIX <|fim_middle|>",  # Qwen, CodeGemma
        "<fim_prefix> PREFIX <fim_suffix> SUFFIX <fim_middle>",  # StarCoder, Granite
        "<fim-prefix> PREFIX <fim-suffix> SUFFIX <fim-middle>",  # SantaCoder
        "<|code_prefix|> PREFIX <|code_suffix|> SUFFIX <|code_middle|>",  # GLM
        "<｜fim▁begin｜> PREFIX <｜fim▁hole｜> SUFFIX <｜fim▁end｜>",  # DeepSeek
        "▁<PRE> PREFIX ▁<SUF> SUFFIX ▁<MID>",  # Code Llama
        "<[fim-suffix]> SUFFIX <[fim-prefix]> PREFIX <[fim-middle]>",  # Seed-Coder
        "[SUFFIX] SUFFIX [PREFIX] PREFIX",  # Codestral
    )
]
_TEXTS = {"PREFIX", "SUFFIX"}
_OWN_NAME = "file\n"  # editors do not say what the file with the gap is called
_REPOSITORY = ("<|repo_name|>", "<repo_name>")
_FILE = ("<|file_sep|>", "<file_sep>", "<|file_separator|>")
_ENDS = ("<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<fim-pad>", "▁<EOT>", *_REPOSITORY, *_FILE)
_MARKERS = {*_ENDS, *(word for layout in _LAYOUTS for word in layout)} - _TEXTS


class InfillEncoder:
    def __init__(self, tokenizer: Any) -> None:
        # Not all tokenizers call these tokens special, and in a user's file they must stay text.
        self._vocabulary = Vocabulary(tokenizer, " ".join(_MARKERS))
        controls = self._vocabulary.controls
        self._layout = next((one for one in _LAYOUTS if set(one) - _TEXTS <= set(controls)), None)
        # It has no line break after the repository's name, and the file's name inside the prefix.
        self._is_starcoder2 = "<file_sep>" in controls
        self._ends = frozenset(controls[marker] for marker in _MARKERS if marker in controls)

    @property
    def is_available(self) -> bool:
        return self._layout is not None

    def encode(self, gap: Gap, limit: int) -> Prompt:
        if self._layout is None:
            raise InvalidArgument(
                "this model has no fill-in-the-middle tokens, so it cannot write up to a suffix: "
                "use a code model that has them"
            )
        vocabulary = self._vocabulary
        texts = {"PREFIX": vocabulary.escape(gap.prefix), "SUFFIX": vocabulary.escape(gap.suffix)}
        files = self._files(gap)
        if self._is_starcoder2 and gap.files:
            texts["PREFIX"] = _OWN_NAME + texts["PREFIX"]
        text = files + "".join(texts.get(word, word) for word in self._layout)
        vocabulary.refuse_far_beyond(text, limit)
        opening = [] if vocabulary.bos is None else [vocabulary.bos]
        return Prompt(opening + vocabulary.encode(text, escaped=True), end_tokens=self._ends)

    def _files(self, gap: Gap) -> str:
        escape = self._vocabulary.escape
        controls = self._vocabulary.controls
        separator = next(filter(controls.__contains__, _FILE), None)
        if not (separator and gap.files):
            return "".join(f"{escape(text)}\n\n" for _, text in gap.files)
        files = "".join(f"{separator}{escape(name)}\n{escape(text)}" for name, text in gap.files)
        repository = next((f"{each}project" for each in _REPOSITORY if each in controls), "")
        if self._is_starcoder2:
            return f"{repository}{files}{separator}"
        heading = f"{repository}\n" if repository else ""
        return f"{heading}{files}{separator}{_OWN_NAME}"
