"""llama.cpp's GBNF as llguidance's Lark, with the same meaning.

GBNF describes characters. Lark has lexemes, which take all that they can and never give any back,
so `[a-z ]+` would swallow the " is " that follows it. Two kinds of lexeme are safe from that: one
that is the whole grammar, which needs rules that do not recur, and one of a single character.
"""

import graphlib
import os
import re
from collections import defaultdict
from dataclasses import dataclass

_TOKEN = re.compile(
    r"""(?P<space>[ \t]+|\#[^\r\n]*)
    |(?P<newline>[\r\n]+)
    |(?P<head>[\w-]+(?=\s*::=))\s*::=
    |(?P<name>[\w-]+)
    |(?P<literal>"(?:\\.|[^"\\])*")
    |(?P<set>\[(?:\\.|[^\]\\])*\])
    |(?P<repeat>[*+?]|\{\s*\d+\s*(?:,\s*\d*\s*)?\})
    |(?P<sign>[|().])""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = re.compile(r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|.", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", **{sign: sign for sign in '\\"[]-'}}
_ANY_CHARACTER = "/(?s:.)/"


@dataclass(frozen=True)
class _Token:
    kind: str
    text: str


def is_gbnf(text: str) -> bool:
    return bool(re.search(r"^[ \t]*[\w-]+\s*::=", text, re.MULTILINE))


def to_lark(text: str) -> str:
    """Raises ValueError for a grammar that is malformed."""
    rules = _read_rules(text)
    used = _used_by_root(rules)
    writer = _Writer(list(used), is_one_lexeme=not _recurs(used))
    for name in used:
        writer.add_rule(name, rules[name])
    return "\n".join(writer.lines)


def _read_rules(text: str) -> dict[str, list[_Token]]:
    """A rule runs up to the next one, so a long one may go on over several lines."""
    rules: dict[str, list[_Token]] = {}
    body = None
    position = 0
    while position < len(text):
        match = _TOKEN.match(text, position)
        if match is None or (body is None and match.lastgroup not in ("space", "newline", "head")):
            line = text.count("\n", 0, position) + 1
            raise ValueError(f"cannot read {text[position : position + 20]!r} on line {line}")
        position = match.end()
        if match.lastgroup == "head":
            body = rules[match["head"]] = []
        elif body is not None and match.lastgroup not in ("space", "newline"):
            body.append(_Token(str(match.lastgroup), match[0]))
    return rules


def _used_by_root(rules: dict[str, list[_Token]]) -> dict[str, list[str]]:
    """The rules that `root` leads to, itself first, each with the rules that it names."""
    used: dict[str, list[str]] = {}
    pending = ["root"]
    while pending:
        name = pending.pop()
        if name not in rules:
            raise ValueError(f"there is no rule named {name!r}")
        if name not in used:
            used[name] = [token.text for token in rules[name] if token.kind == "name"]
            pending += used[name]
    return used


def _recurs(used: dict[str, list[str]]) -> bool:
    try:
        graphlib.TopologicalSorter(used).prepare()
    except graphlib.CycleError:
        return True
    return False


class _Writer:
    def __init__(self, names: list[str], *, is_one_lexeme: bool) -> None:
        self._is_one_lexeme = is_one_lexeme
        # In Lark, a name in capitals is a lexeme or a part of one.
        prefix = "RULE" if is_one_lexeme else "rule"
        self._names = {name: f"{prefix}_{number}" for number, name in enumerate(names)}
        self.lines = [f"start: {self._names['root']}"]

    def add_rule(self, name: str, body: list[_Token]) -> None:
        if not self._is_one_lexeme and _lists_words(body):
            expression = self._branches([_text_of(token) for token in body[::2]])
        else:
            expression = self._expression(name, body)
        self.lines.append(f"{self._names[name]}: {expression}")

    def _expression(self, rule: str, body: list[_Token]) -> str:
        groups: list[list[list[str]]] = [[[]]]  # the open groups' alternatives, and their items
        for token in body:
            items = groups[-1][-1]
            if token.text == "(":
                groups.append([[]])
            elif token.text == ")" and len(groups) > 1:
                closed = _either(groups.pop())
                groups[-1][-1].append(f"({closed})")
            elif token.text == "|":
                groups[-1].append([])
            elif token.kind == "repeat" and items:
                items[-1] = _repeated(items[-1], "".join(token.text.split()))
            else:
                items.append(self._item(rule, token))
        if len(groups) > 1:
            raise ValueError(f"the rule {rule!r} has a ( that is never closed")
        return _either(groups[0])

    def _item(self, rule: str, token: _Token) -> str:
        if token.kind == "name":
            return self._names[token.text]
        if token.kind == "literal":
            return self._literal(_text_of(token))
        if token.kind == "set":
            return _character_set(token.text[1:-1])
        if token.text == ".":
            return _ANY_CHARACTER
        raise ValueError(f"the rule {rule!r} has a {token.text} out of place")

    def _literal(self, text: str) -> str:
        if not text:
            return '""'
        if self._is_one_lexeme:
            return f"/{''.join(map(_spelt, text))}/"
        return " ".join(f"/{_spelt(character)}/" for character in text)

    def _branches(self, words: list[str]) -> str:
        """Words as a tree, since the parser follows only so many alternatives at once."""
        rests: dict[str, list[str]] = defaultdict(list)
        for word in dict.fromkeys(words):
            rests[word[:1]].append(word)
        branches = []
        for alike in rests.values():
            shared = os.path.commonprefix(alike)  # noqa: RUF071  (these are not paths)
            branch = self._literal(shared)
            if len(alike) > 1:
                rest = self._branches([word[len(shared) :] for word in alike])
                name = f"words_{len(self.lines)}"
                self.lines.append(f"{name}: {rest}")
                branch += f" {name}"
            branches.append(branch)
        return " | ".join(branches)


def _lists_words(body: list[_Token]) -> bool:
    has_words = all(token.kind == "literal" for token in body[::2])
    return len(body) % 2 == 1 and has_words and all(token.text == "|" for token in body[1::2])


def _either(alternatives: list[list[str]]) -> str:
    return " | ".join(" ".join(items) or '""' for items in alternatives)


def _repeated(item: str, times: str) -> str:
    if re.fullmatch(r"\{0(,0)?\}", times):
        return '""'
    if " " in item or item[-1] in "*+?}":
        item = f"({item})"
    return item + times


def _text_of(literal: _Token) -> str:
    return "".join(map(_unescaped, _CHARACTER.findall(literal.text[1:-1])))


def _character_set(inside: str) -> str:
    negation = "^" if inside.startswith("^") else ""
    pieces = _CHARACTER.findall(inside.removeprefix("^"))
    spelt = ""
    while pieces:
        spelt += _spelt(_unescaped(pieces.pop(0)))
        if len(pieces) > 1 and pieces[0] == "-":
            spelt += "-" + _spelt(_unescaped(pieces[1]))
            del pieces[:2]
    return f"/[{negation}{spelt}]/"


def _unescaped(piece: str) -> str:
    if len(piece) == 1:
        return piece
    if len(piece) > 2:
        return chr(int(piece[2:], 16))
    if piece[1] not in _ESCAPES:
        raise ValueError(f"{piece} is not an escape of GBNF")
    return _ESCAPES[piece[1]]


def _spelt(character: str) -> str:
    """A character as no regex can mistake it."""
    if character.isascii() and character.isalnum():
        return character
    return f"\\x{{{ord(character):x}}}"
