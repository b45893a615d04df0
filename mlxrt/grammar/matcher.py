"""Schemas, regexes and grammars, compiled by llguidance into matchers that mask tokens."""

import copy
import json
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark

from mlxrt.errors import GenerationError, GrammarError
from mlxrt.grammar import gbnf
from mlxrt.grammar.given_schemas import json_schema, listed_answers, parsed, refuse_mistaken
from mlxrt.grammar.schema import enforceable
from mlxrt.grammar.token_table import grammar_tokenizer

CACHED_GRAMMARS = 64
# llguidance recurses along chains of rules and $refs, with up to 7 KB of stack for each part.
MAX_PARTS = 50_000  # rules, groups, and the keys and arrays of schemas
_STACK_BYTES = 512 << 20  # only what is used takes memory
_setting_stack = threading.Lock()

# Strings, comments and regexes are matched only so that a "%json" inside one is passed over.
_LARK_PIECE = re.compile(r'"(?:\\.|[^"\\\n])*"|(?://|#)[^\n]*|/(?:\\.|[^/\\\n])+/|(%json\s*)')
_PART = re.compile(r'"(?:\\.|[^"\\\n])*"|(?://|#)[^\n]*|/(?:\\.|[^/\\\n])+/|(:+|[(\[])')


@dataclass(frozen=True)
class Constraint:
    """What a reply must look like, as a Lark grammar."""

    lark: str
    schema: Any = field(default=None, compare=False)
    labels: tuple[str, ...] = ()  # every answer that it allows, if it is a list of them

    @classmethod
    def of(
        cls,
        *,
        schema: Any = None,
        regex: str | None = None,
        grammar: str | None = None,
        choices: Sequence[str] | None = None,
    ) -> "Constraint | None":
        if isinstance(choices, Iterator):
            choices = list(choices)
        options = {"schema": schema, "regex": regex, "grammar": grammar, "choices": choices}
        given = [name for name, value in options.items() if value is not None]
        if not given:
            return None
        if len(given) > 1:
            raise GrammarError(f"give only one of {' and '.join(given)}")
        try:
            lark = _TO_LARK[given[0]](options[given[0]])
            lark.encode()  # refuses lone surrogates
        except GrammarError:
            raise
        except Exception as error:  # a caller's value may be of any type
            raise GrammarError(f"invalid {given[0]}: {error}") from error
        return cls(lark, schema, _labels(schema, choices))

    def parse(self, text: str) -> object:
        """The value of a finished reply: an instance of its type, a JSON value, or None."""
        if self.schema is None:
            return None
        try:
            return parsed(self.schema, text)
        except BaseException as error:  # a pydantic validator is users' code
            raise GenerationError(f"the reply does not validate: {error}") from error


class Matcher:
    """One reply's place in a grammar. Once it has failed, it allows nothing."""

    def __init__(self, start: LLMatcher, tokenizer: LLTokenizer) -> None:
        self.tokenizer = tokenizer
        self._start = start
        self._end_tokens = frozenset(tokenizer.eos_tokens)
        self.reset()

    def reset(self) -> None:
        self._state = self._start.deep_copy()

    def clone(self) -> "Matcher":
        twin = copy.copy(self)
        twin._state = self._state.deep_copy()
        return twin

    @property
    def finished(self) -> bool:
        """Whether the text is complete and only an end token can follow."""
        return self._state.is_stopped() and not self._state.is_error()

    def forced(self) -> list[int]:
        """The tokens of the text that must come next."""
        return self._state.compute_ff_tokens()

    def forced_bytes(self) -> bytes:
        """The text that must come next, even where its last token is still open."""
        return self._state.compute_ff_bytes()

    def allowed_prefix(self, tokens: Sequence[int]) -> int:
        """How many of `tokens` could be committed, one after another."""
        trial = self.clone()
        for count, token in enumerate(tokens):
            try:
                trial.commit(token)
            except GenerationError:
                return count
            if token in self._end_tokens:
                return count + 1
        return len(tokens)

    def completes(self, text: bytes) -> bool:
        """Whether the reply could end with `text`, from here."""
        trial = self._state.deep_copy()
        tokens = self.tokenizer.tokenize_bytes(text)
        return trial.try_consume_tokens(tokens) == len(tokens) and trial.is_accepting()

    def mask(self, ahead: Sequence[int] = ()) -> bytes:
        """One bit a token, lowest first, set if it may follow the uncommitted tokens `ahead`."""
        state = self._state.deep_copy() if ahead else self._state
        for token in ahead:
            self._advance(state, token)
        mask = state.compute_bitmask()
        _raise_if_failed(state)
        return mask

    def commit(self, token: int) -> None:
        self._advance(self._state, token)

    def _advance(self, state: LLMatcher, token: int) -> None:
        if not (token in self._end_tokens and state.is_stopped()):
            state.consume_token(token)
        _raise_if_failed(state)


class Grammars:
    """One model's llguidance tokenizer, built on first use, and its latest compiled grammars."""

    def __init__(self, hf_tokenizer: Any, vocab_size: int, end_tokens: Iterable[int]) -> None:
        self._hf_tokenizer = hf_tokenizer
        self._vocab_size = vocab_size
        self._end_tokens = frozenset(end_tokens)
        self._lock = threading.Lock()
        self._tokenizer: LLTokenizer | None = None
        self._compiled = lru_cache(CACHED_GRAMMARS)(self._compile)

    def matcher(self, constraint: Constraint | None, frame: str | None) -> Matcher | None:
        """A fresh matcher for `frame`, in which `@answer` stands for `constraint`."""
        if constraint is None and frame is None:
            return None
        start = self._compiled(constraint and constraint.lark, frame)
        return Matcher(start, self._load_tokenizer())

    def _compile(self, answer: str | None, frame: str | None) -> LLMatcher:
        parts = {"frame": frame and _with_checked_schemas(frame), "answer": answer}
        grammars = [{"name": name, "lark_grammar": lark} for name, lark in parts.items() if lark]
        _check_size(*filter(None, parts.values()))
        tokenizer = self._load_tokenizer()
        text = json.dumps({"grammars": grammars})
        limits = LLParserLimits(verbose_errors=False)
        matcher = _on_a_large_stack(lambda: LLMatcher(tokenizer, text, log_level=0, limits=limits))
        matcher.compute_bitmask()  # some faults show only now
        problem = matcher.get_error() or "; ".join(matcher.get_grammar_warnings())
        if problem:
            raise GrammarError(f"the grammar cannot be enforced: {_brief(problem)}")
        return matcher

    def _load_tokenizer(self) -> LLTokenizer:
        with self._lock:
            if self._tokenizer is None:
                self._tokenizer = grammar_tokenizer(
                    self._hf_tokenizer, self._vocab_size, self._end_tokens
                )
            return self._tokenizer


def _check_size(*grammars: str) -> None:
    parts = (piece for text in grammars for piece in _PART.finditer(text) if piece[1])
    if next(islice(parts, MAX_PARTS, None), None):
        raise GrammarError(
            f"the grammar is too large: the limit is {MAX_PARTS:,} rules, groups and schema keys"
        )


def _on_a_large_stack(build: Callable[[], LLMatcher]) -> LLMatcher:
    """An overflow would end the process. llguidance lets go of the GIL while it compiles."""
    built: Future[LLMatcher] = Future()

    def run() -> None:
        try:
            built.set_result(build())
        except BaseException as error:
            built.set_exception(error)

    with _setting_stack:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            threading.Thread(target=run, name="mlxrt-grammar", daemon=True).start()
        finally:
            threading.stack_size(usual)
    return built.result()


def _raise_if_failed(state: LLMatcher) -> None:
    if state.is_error():
        raise GenerationError(f"the grammar failed: {_brief(state.get_error())}")


def _brief(problem: str) -> str:
    """llguidance's message without the numbered lines of grammar that it quotes."""
    quoted = r"^\s*(\d+ \|.*|[ |]*\^+)$|<non-verbose/>"
    message = " ".join(re.sub(quoted, "", problem, flags=re.MULTILINE).split())
    return message.replace("NoExtensionBias", "no text can satisfy it")[:500]


def _from_schema(schema: Any) -> str:
    checked = enforceable(given := json_schema(schema))
    if isinstance(schema, dict):
        refuse_mistaken(given)
    return f"start: %json {json.dumps(checked, ensure_ascii=False)}"


def _from_regex(regex: str) -> str:
    if (len(regex) - len(regex.rstrip("\\"))) % 2:
        raise GrammarError("the regex ends in a lone backslash")
    return f"start: /{regex_to_lark(regex, 'd')}/" if regex != "" else 'start: ""'


def _from_grammar(text: str) -> str:
    if not text.strip():
        raise GrammarError("the grammar is empty")
    _check_size(text)
    return gbnf.to_lark(text) if gbnf.is_gbnf(text) else _with_checked_schemas(text)


def _from_choices(choices: Sequence[str]) -> str:
    texts = [] if isinstance(choices, str) else list(choices)
    if not texts or not all(isinstance(text, str) for text in texts):
        raise GrammarError("choices must be a list of one or more strings")
    return "start: CHOICE\nCHOICE: " + " | ".join(json.dumps(t, ensure_ascii=False) for t in texts)


def _labels(schema: Any, choices: Sequence[str] | None) -> tuple[str, ...]:
    if schema is not None:
        values = listed_answers(json_schema(schema))
        return tuple(json.dumps(value, ensure_ascii=False) for value in values)
    if choices is None or "" in choices:  # an empty answer has no score
        return ()
    return tuple(choices)


_TO_LARK: dict[str, Any] = {
    "schema": _from_schema,
    "regex": _from_regex,
    "grammar": _from_grammar,
    "choices": _from_choices,
}


def _with_checked_schemas(lark: str) -> str:
    """Hold each `%json` in a Lark grammar to the rules for schemas."""
    position = 0
    while piece := _LARK_PIECE.search(lark, position):
        position = piece.end()
        if piece[1]:
            try:
                schema, end = json.JSONDecoder().raw_decode(lark, position)
                checked = json.dumps(enforceable(schema), ensure_ascii=False)
            except GrammarError:
                raise
            except (ValueError, TypeError, RecursionError) as error:
                raise GrammarError(f"invalid schema after %json: {error}") from error
            lark = lark[:position] + checked + lark[end:]
            position += len(checked)
    return lark
