"""Text to tokens and back, from any thread, with a way to keep control tokens as text."""

import re
import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers

from mlxrt.errors import ContextOverflow, InvalidArgument

# Unicode noncharacters. _BREAK goes inside a typed control token, so that neither the template
# nor the tokenizer recognises it, and is removed once control tokens have been split off.
_ESCAPE = "\ufdd0"
_BREAK = _ESCAPE + "\ufdd1"
_LITERAL_ESCAPE = _ESCAPE + "\ufdd2"

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF_CHARACTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_BYTE_FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_COUNTING_STEP = 1 << 16


class Vocabulary:
    """A Hugging Face tokenizer. Its control tokens are the special ones and those in `markup`."""

    def __init__(self, tokenizer: Any, markup: str) -> None:
        self._tokenizer = tokenizer
        self._lock = threading.Lock()
        self._backend: Tokenizer | None = getattr(tokenizer, "backend_tokenizer", None)
        if self._backend is not None:
            self._backend.no_truncation()
            self._backend.no_padding()
        self._added: dict[int, AddedToken] = dict(getattr(tokenizer, "added_tokens_decoder", {}))
        self._bytes = {token: added.content.encode() for token, added in self._added.items()}
        self.size: int = max(len(tokenizer), max(self._added, default=0) + 1)
        self.controls = {
            added.content: token
            for token, added in self._added.items()
            if added.content.strip() and (added.special or _is_markup(added.content, markup))
        }
        longest_first = sorted(self.controls, key=len, reverse=True)
        self._control = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._control_start = _first_characters(longest_first)
        sample = tokenizer.encode("a b")
        self.bos: int | None = sample[0] if sample[:1] == [tokenizer.bos_token_id] else None
        self._byte_level = "Ġ" in "".join(tokenizer.convert_ids_to_tokens(sample))

    def escape(self, text: str) -> str:
        """Mark the control tokens in `text` so that `encode(..., escaped=True)` spells them out."""
        return self._control_start.sub(rf"\g<0>{_BREAK}", text.replace(_ESCAPE, _LITERAL_ESCAPE))

    def split(self, text: str) -> list[str]:
        """`text` as its control tokens and the runs between them."""
        return [piece for piece in self._control.split(text) if piece]

    def encode(self, text: str, *, escaped: bool = False) -> list[int]:
        """The tokens of `text`, with nothing added."""
        check_unicode(text, "the prompt")
        escaped = escaped and _ESCAPE in text
        if self._backend is None:
            return self._encode_in_python(text, escaped)
        if not escaped:
            return _encode(self._backend, text)
        unescaping, true_ids = self._unescaping
        return [true_ids.get(token, token) for token in _encode(unescaping, text)]

    def refuse_far_beyond(self, text: str, limit: int) -> None:
        """Raise, with an estimated count, instead of tokenising all of a text that cannot fit."""
        if len(text) <= max(8 * limit, _COUNTING_STEP):
            return
        count = 0
        for end in range(_COUNTING_STEP, len(text), _COUNTING_STEP):
            count += len(self.encode(text[end - _COUNTING_STEP : end]))
            if count > 2 * limit:
                raise ContextOverflow(count * len(text) // end, limit)

    def decode(self, tokens: Sequence[int]) -> str:
        known = [token for token in tokens if 0 <= token < self.size]
        if self._backend is not None:
            return str(self._backend.decode(known, skip_special_tokens=False))
        with self._lock:
            return str(self._tokenizer.decode(known))

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to a text; nothing for the ids that only pad a model's head."""
        if token not in self._bytes:
            self._bytes[token] = self._spell(token)
        return self._bytes[token]

    def _spell(self, token: int) -> bytes:
        known = 0 <= token < self.size
        piece: str = (known and self._tokenizer.convert_ids_to_tokens(token)) or ""
        if self._byte_level and all(character in _BYTE_OF_CHARACTER for character in piece):
            return bytes(_BYTE_OF_CHARACTER[character] for character in piece)
        byte = _BYTE_FALLBACK.fullmatch(piece)
        if byte:
            return bytes.fromhex(byte[1])
        return piece.replace("▁", " ").encode()

    @cached_property
    def _unescaping(self) -> tuple[Tokenizer, dict[int, int]]:
        """A tokenizer on the same model that removes escapes, and the true ids of its additions."""
        assert self._backend is not None
        tokenizer = Tokenizer(self._backend.model)
        steps = [normalizers.Replace(_BREAK, ""), normalizers.Replace(_LITERAL_ESCAPE, _ESCAPE)]
        own = [] if self._backend.normalizer is None else [self._backend.normalizer]
        tokenizer.normalizer = normalizers.Sequence([*steps, *own])
        tokenizer.pre_tokenizer = self._backend.pre_tokenizer
        split_inside(tokenizer, self.controls)
        tokenizer.add_tokens(
            [
                AddedToken(
                    added.content,
                    single_word=added.single_word,
                    lstrip=added.lstrip,
                    rstrip=added.rstrip,
                    normalized=added.normalized and added.content not in self.controls,
                )
                for added in self._added.values()
            ]
        )
        ids = {tokenizer.token_to_id(added.content): token for token, added in self._added.items()}
        return tokenizer, {own_id: token for own_id, token in ids.items() if own_id is not None}

    def _encode_in_python(self, text: str, escaped: bool) -> list[int]:
        runs = [run.replace(_LITERAL_ESCAPE, _ESCAPE) for run in text.split(_BREAK)]
        with self._lock:
            return [
                token
                for run in (runs if escaped else [text])
                for token in self._tokenizer.encode(run, add_special_tokens=False)
            ]


def split_inside(backend: Any, controls: Iterable[str]) -> None:
    """A Unigram model, such as XLM-RoBERTa's, has control tokens among its ordinary pieces.

    It would find them in a text again, so each one that reaches it is split after its first
    character. Those that are meant as control tokens have been taken out by then.
    """
    starts = [f"{re.escape(control[0])}(?={re.escape(control[1:])})" for control in controls]
    if not (starts and isinstance(backend.model, models.Unigram)):
        return
    split = pre_tokenizers.Split(Regex("|".join(starts)), "merged_with_previous")
    own = [] if backend.pre_tokenizer is None else [backend.pre_tokenizer]
    backend.pre_tokenizer = pre_tokenizers.Sequence([*own, split])


def check_unicode(text: str, where: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidArgument(
            f"{where} holds a lone surrogate (U+{ord(text[error.start]):04X}), "
            "which is not valid Unicode; remove it"
        ) from None


def _encode(tokenizer: Tokenizer, text: str) -> list[int]:
    # Only the batch calls release the GIL.
    return list(tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)


def _is_markup(token: str, markup: str) -> bool:
    return len(token) > 2 and not token.isalnum() and token in markup


def _first_characters(words: Sequence[str]) -> re.Pattern[str]:
    """Matches the first character of each occurrence of a word, overlapping ones included."""
    rests = defaultdict(list)
    for word in words:
        rests[word[0]].append(re.escape(word[1:]))
    branches = [f"{re.escape(first)}(?={'|'.join(rest)})" for first, rest in rests.items()]
    return re.compile("|".join(branches) or "(?!)")
