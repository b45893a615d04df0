"""A model's call format, worked out from how its template writes sample calls."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from mlxrt.text.formats.families import CALL_FORMATS, CallFormat, Layout, Pairs, Tags
from mlxrt.text.formats.markup import MARKER, pieces, shared_end, shared_start
from mlxrt.text.prompts.messages import Message
from mlxrt.text.prompts.renderer import (
    ANSWER,
    ANSWERED,
    ASKED,
    CALL,
    CALLED,
    OTHER_CALL,
    PARAMETERS,
    QUESTION,
    RESULT,
    TOOL,
    Renderer,
    answered,
)
from mlxrt.text.replies.reader import ReplyReader

Spelling = Literal["json"] | Pairs | Tags

_JSON = re.compile(r'\{\s*"qKq"\s*:\s*"qVq"\s*,[^{}]*7357\s*\}')
_PAIRS = re.compile(r"([({])qKq(\s*[:=]\s*)(\S+?)qVq\3(,\s*)qLq\2\3qWq\3\4qMq\2(?:7357)([)}])")
_TAGS = re.compile(r"(.*?)qKq(.*?)qVq(.*?)qLq\2qWq\3qMq(.*?)7357", re.DOTALL)
_THOUGHT_END = re.compile(r".*[<\[][^<>\s]*(?:think|thought|reason)[^<>\s]*?[>\]]", re.I | re.S)


def find_call_format(renderer: Renderer, tokenizer: Any) -> CallFormat | None:
    """The format in which the model was trained to call tools, if there is any sign of one."""
    if renderer.call_tools is None:
        return _taught(renderer, tokenizer)
    text = renderer.probe_calls(answered(CALLED))
    derived = _derive(renderer)
    if derived and not _reads_back(derived, text):
        derived = None
    known = [
        calls
        for calls in CALL_FORMATS.values()
        if any(start in text for start in calls.starts)
        and (derived is None or derived.starts[0].startswith(calls.starts))
        and _reads_back(calls, text)
    ]
    # Formats that differ only in whitespace all read it. Prefer the one that wrote it.
    exact = [calls for calls in known if calls.opening(CALL.name) in text]
    found = next(filter(None, [*exact, *known, derived]), None)
    if found:
        return found
    if not (tokenizer.has_tool_calling and renderer.call_tools):
        return None
    start = tokenizer.tool_call_start
    end = tokenizer.tool_call_end
    return CallFormat((start,), (), end, read_block=tokenizer.tool_parser)


def _taught(renderer: Renderer, tokenizer: Any) -> CallFormat | None:
    """For a template that lists tools and writes no calls: one that it or the vocabulary names."""
    text = renderer.probe([ASKED], [TOOL])
    if CALL.name not in text:
        return None
    text += tokenizer.tool_call_start or ""
    named = (calls for calls in CALL_FORMATS.values() if calls.starts[0] in text)
    return next((calls for calls in named if MARKER.match(calls.starts[0])), None)


def _reads_back(calls: CallFormat, text: str) -> bool:
    layout = Layout(calls=calls, tools={CALL.name: PARAMETERS}, must_call=True)  # so, exactly
    reader = ReplyReader(lambda _: text.encode(), layout)
    reader.feed(0)
    reader.finish(cut=False)
    found = [(call.name, call.arguments) for call in reader.tool_calls]
    opened = calls.section[0].strip() in text and any(
        pattern.search(_name_first(text)) for pattern in calls.patterns
    )
    return opened and found == [(CALL.name, CALL.arguments)]


def _derive(renderer: Renderer) -> CallFormat | None:
    """Take apart `head arguments between arguments tail`, the rendering of two calls."""
    message = replace(CALLED, calls=(CALL, OTHER_CALL))
    if renderer.probe_calls(answered(message)).count("qVq") != 2:
        message = CALLED
    whole, last = (_reply(renderer, turns) for turns in (answered(message), [message]))
    for call_id in renderer.ids([message]).values():
        hole = re.sub(r"\d+$", "№", call_id) if "qFq" in call_id or "qGq" in call_id else "№"
        whole = whole.replace(call_id, hole)
        last = last.replace(call_id, hole)
    found = _find_arguments(whole)
    if not found:
        return None
    spelling, head, after = found
    second = _find_arguments(after) if message != CALLED else None
    tail = (second[2] if second else after).partition(RESULT)[0]
    # A model need not write an id of its own after the arguments.
    tail, last = (re.sub(r',\s*"\w+":\s*"№"', "", text) for text in (tail, last))
    section = ""
    opening = head
    closing = None
    separator = None
    if second:
        between = re.sub(r'^,\s*"\w+":\s*"№"', "", second[1]).replace(OTHER_CALL.name, CALL.name)
        head = re.sub(r"\b[01]\b", "№", head)
        between = re.sub(r"\b[12]\b", "№", between)
        opening = shared_end(head, between).lstrip()
        section = head.removesuffix(opening)
        between = between.removesuffix(opening)
        closing = shared_start(between, tail).rstrip()
        separator = between.removeprefix(closing)
    if CALL.name not in opening:
        return None
    end, end_tokens = _end_of_reply(renderer, tail.removeprefix(closing or ""), last)
    opening = opening.replace(CALL.name, "NAME")
    starts = [_start(section + opening)]
    if opening.startswith("<"):
        starts.append(_start(opening))
    if not section and opening.startswith("NAME") and separator and separator.strip():
        starts.append(separator.lstrip() + starts[0])
    return CallFormat(
        tuple(dict.fromkeys(starts)),
        (opening,),
        end if closing is None else closing,
        spelling,
        separator,
        (section, "" if closing is None else end),
        end_tokens,
    )


def _reply(renderer: Renderer, turns: Sequence[Message]) -> str:
    """A rendering, from where the model would write its calls."""
    text = _name_first(renderer.probe_calls(turns))
    cue = renderer.probe_calls([], add_generation_prompt=True)
    prompt = cue.removeprefix(shared_start(cue, renderer.probe_calls([])))
    at = text.partition(CALL.name)[0].rfind(prompt) if prompt.strip() else -1
    text = text[at + len(prompt) :] if at >= 0 else text.removeprefix(shared_start(text, cue))
    thought = _THOUGHT_END.match(text.partition(CALL.name)[0])
    return text[thought.end() if thought else 0 :].lstrip()


def _name_first(text: str) -> str:
    """Calls as a grammar can force them and as they stream. The parser reads the original too."""
    text = re.sub(r'"(\{\\"qKq.*?7357\})"', lambda found: found[1].replace('\\"', '"'), text)
    return re.sub(rf'("\w+":\s*{_JSON.pattern})(,\s*)("\w+":\s*"q[FG]q")', r"\3\2\1", text)


def _find_arguments(text: str) -> tuple[Spelling, str, str] | None:
    """How the first sample arguments in `text` are spelt, with the text before and after them."""
    found = _JSON.search(text)
    if found:
        return "json", text[: found.start()], text[found.end() :]
    found = _PAIRS.search(text)
    if found:
        bracket, equals, quote, comma, close = found.groups()
        pairs = Pairs(bracket, equals, comma, close, "" if quote in "\"'" else quote)
        return pairs, text[: found.start()], text[found.end() :]
    found = _TAGS.match(text)
    if not found:
        return None
    head, middle, gap, number_middle = found.groups()
    if middle != number_middle:
        middle = middle.replace("true", "STRING")
        if middle.replace("STRING", "false") != number_middle:
            return None
    before = shared_end(head, gap).lstrip()
    before = before[max(before.find("<"), 0) :]
    close = gap.removesuffix(before)
    padding = "\n" if middle.endswith("\n") and close.startswith("\n") else ""
    if not (before and close.strip()):
        return None
    tags = Tags(f"{before}KEY{middle.removesuffix(padding)}", close.removeprefix(padding), padding)
    after = text[found.end() :]
    return tags, head.removesuffix(before), after.removeprefix(shared_start(close, after))


def _end_of_reply(renderer: Renderer, tail: str, as_last: str) -> tuple[str, tuple[str, ...]]:
    """How much of `tail` the model writes, and the token that then ends its turn, if a new one."""
    after_answer = renderer.probe_calls([ANSWERED]).partition(ANSWER)[2]
    next_turn = renderer.probe_calls([ANSWERED, ASKED]).partition(ANSWER)[2].partition(QUESTION)[0]
    turn_ends = {*MARKER.findall(after_answer), *MARKER.findall(next_turn)[:1]}
    spelt = after_answer.split()[:1]
    if spelt:  # It need not look like a marker.
        tail, ended, _ = tail.partition(spelt[0])
        if ended and not turn_ends & {*MARKER.findall(tail)}:
            return tail.rstrip(), ()
    written: list[str] = []
    for piece in pieces(tail):
        if piece in turn_ends:
            return "".join(written).rstrip(), ()
        # What is there only when a result follows belongs to the result.
        if piece.strip() and "".join([*written, piece]) not in as_last.rpartition("7357")[2]:
            break
        written.append(piece)
    end = "".join(written).rstrip()
    markers = [marker for marker in MARKER.findall(end) if "/" not in marker]
    if markers and end.endswith(markers[-1]):
        return end.removesuffix(markers[-1]), (markers[-1],)
    return end, ()


def _start(opening: str) -> str:
    """The least of an opening that is worth stopping at."""
    first = pieces(opening)[0]
    if first[0] in "<[" and len(first) > 1 and not re.search("NAME|№", first):
        return first
    word = re.split(r"\s|NAME|№|(?<=.)\{", opening)[0]
    if len(word) >= 3:
        return word.removesuffix(":") if word[0] == "{" else word
    before, name, after = opening.partition("NAME")
    return before + name + "".join(pieces(after)[:1])
