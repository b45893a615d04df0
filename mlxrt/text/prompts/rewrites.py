"""Rewrites of a conversation for templates that cannot render it as it is. None loses text."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, pairwise

from mlxrt.api.types import ToolCall
from mlxrt.text.formats.families import CallFormat
from mlxrt.text.formats.schemas import to_json
from mlxrt.text.prompts.messages import Message, Tool

History = Sequence[Message]

_AFTER_RESULTS = (
    "Using this result, write your answer as a plain sentence, unless you need a different call "
    "first."
)
_IMAGE_NOTE = "(The image is in the next message.)"


def link_results(messages: History) -> Iterator[Message]:
    """Order results as their calls, with those ids and names. One with no call is user text.

    Templates look calls up by id, so one that is missing or used before is replaced.
    """
    previous = Message("user")
    sent_ids = list[str]()
    used: set[str] = set()
    for is_result, run in groupby(messages, lambda message: message.role == "tool"):
        if is_result:
            yield from _link(previous, sent_ids, list(run))
            continue
        for message in run:
            sent_ids = [call.id for call in message.calls]
            calls = []
            for call in message.calls:
                call_id = call.id or f"call_{len(used)}"
                while call_id in used:
                    call_id += f"_{len(used)}"
                used.add(call_id)
                calls.append(replace(call, id=call_id))
            yield (previous := replace(message, calls=tuple(calls)))


def _link(caller: Message, sent_ids: list[str], results: list[Message]) -> list[Message]:
    calls = caller.calls
    place_of = dict(
        reversed([(call_id, place) for place, call_id in enumerate(sent_ids) if call_id])
    )
    places = [place_of.pop(result.call_id, None) for result in results]
    spare = iter(sorted(set(range(len(calls))) - set(places)))
    linked = []
    for place, result in zip(places, results, strict=True):
        place = next(spare, len(calls)) if place is None else place
        if place == len(calls):
            linked.append((place, _result_as_text(result)))
        else:
            linked.append((place, replace(result, call_id=calls[place].id, name=calls[place].name)))
    # Images reach the model in the order they were given, so results that hold some cannot move.
    if all(len(result.texts) == 1 for result in results):
        linked.sort(key=lambda entry: entry[0])
    return [result for _, result in linked]


def describe_tools(messages: History, tools: Sequence[Tool], calls: CallFormat) -> list[Message]:
    """Add the tools, and how to call them, to the system prompt."""
    example = calls.write([ToolCall("", "tool_name", {"parameter": "value"})])
    listing = "\n".join(map(to_json, tools))
    text = (
        f"You can call these tools, given as JSON Schema:\n{listing}\n\n"
        f"To call one, write:\n{example}\nIts result will be sent back to you."
    )
    note = Message("system", (text,))
    if messages[0].role == "system":
        return [_joined([messages[0], note]), *messages[1:]]
    return [note, *messages]


def calls_as_text(messages: History, calls: CallFormat) -> Iterator[Message]:
    """Write calls into the content, for a template that does not know them."""
    for message in messages:
        if message.calls:
            message = _joined([message, Message("", (calls.write(message.calls),))])
        yield replace(message, calls=())


def results_as_text(messages: History, *, explained: bool) -> Iterator[Message]:
    """A model that was not trained on the format needs it `explained`, or it calls again."""
    for is_result, run in groupby(messages, lambda message: message.role == "tool"):
        if not is_result:
            yield from run
            continue
        results = [_result_as_text(result) for result in run]
        if explained:
            results.append(Message("user", (_AFTER_RESULTS,)))
        yield _joined(results)


def system_in_results(messages: History) -> list[Message]:
    """Add a system message to the tool result beside it.

    As a user's turn it would end the tool loop, whose thoughts many templates then drop.
    """
    turns: list[Message] = []
    for message in messages:
        previous = turns[-1] if turns else Message("user")
        if message.role == "system" and previous.role == "tool":
            turns[-1] = _joined([previous, message])
        elif message.role == "tool" and previous.role == "system" and len(turns) > 1:
            turns[-1] = replace(message, texts=_joined([previous, message]).texts)
        else:
            turns.append(message)
    return turns


def images_in_user_turns(messages: History, blind_roles: Collection[str]) -> list[Message]:
    """Move the images of these roles to a user's turn that follows. Their order stays."""
    turns: list[Message] = []
    moved = 0
    for message, following in zip(messages, [*messages[1:], None], strict=True):
        images = len(message.texts) - 1
        if images and (message.role in blind_roles or moved):
            message = replace(message, texts=("\n".join(_with_notes(message.texts)),))
            moved += images
        turns.append(message)
        # Nothing may come between a call and its results.
        if moved and (following is None or following.role != "tool"):
            turns.append(Message("user", ("",) * (moved + 1)))
            moved = 0
    return turns


def _with_notes(texts: Sequence[str]) -> list[str]:
    noted = [texts[0]]
    for text in texts[1:]:
        noted += [_IMAGE_NOTE, text]
    return [text for text in noted if text]


def one_call_a_turn(messages: History) -> Iterator[Message]:
    """Turn parallel calls into a call, its result, the next call, and so on."""
    waiting: list[Message] = []
    for message in messages:
        while waiting and not (message.role == "tool" and message.call_id not in _ids(waiting)):
            yield waiting.pop(0)
        waiting += [Message("assistant", calls=(call,)) for call in message.calls[1:]]
        yield replace(message, calls=message.calls[:1])
    yield from waiting


def text_before_calls(messages: History) -> Iterator[Message]:
    """Give the text beside a call a turn of its own."""
    for message in messages:
        if message.calls and message.texts != ("",):
            yield replace(message, calls=())
            message = Message("assistant", calls=message.calls)
        yield message


def text_as_reasoning(messages: History, *, lasting: bool) -> list[Message]:
    """Add the text beside a call to its reasoning, as far back as the template shows that."""
    others = [i for i, m in enumerate(messages) if m.role != "tool" and not m.calls]
    start = 0 if lasting or not others else others[-1]
    moved = [
        replace(m, texts=("",), reasoning="\n\n".join(filter(None, [m.reasoning, m.texts[0]])))
        if m.calls and len(m.texts) == 1
        else m
        for m in messages[start:]
    ]
    return [*messages[:start], *moved]


def text_in_results(messages: History) -> list[Message]:
    """Move the text beside a call to its result, for a template with no other place for it."""
    turns = list(messages)
    for at, (caller, result) in enumerate(pairwise(messages)):
        if caller.calls and caller.texts != ("",) and result.role == "tool":
            said = Message("", (f"(You wrote with this call: {' '.join(caller.texts)})",))
            turns[at] = replace(caller, texts=("",))
            turns[at + 1] = replace(result, texts=_joined([said, result]).texts)
    return turns


def system_in_last_question(messages: History) -> list[Message]:
    """For a template that shows the system prompt only in a question that ends the chat."""
    turns = list(messages)
    questions = [at for at, message in enumerate(turns) if message.role == "user"]
    if turns[0].role != "system" or turns[-1].role == "user" or not questions:
        return turns
    turns[questions[-1]] = replace(_joined([turns[0], turns[questions[-1]]]), role="user")
    return turns[1:]


def place_system(messages: History, *, first: bool, later: bool) -> list[Message]:
    """Join the opening system messages. Those the template cannot show stay put, as user text."""
    count = next((i for i, m in enumerate(messages) if m.role != "system"), len(messages))
    rest = [
        replace(message, role="user") if message.role == "system" and not later else message
        for message in messages[count:]
    ]
    if count == 0:
        return rest
    return [replace(_joined(messages[:count]), role="system" if first and rest else "user"), *rest]


def alternating(messages: History) -> list[Message]:
    """Start with a user's turn, drop empty replies, and never give one side two turns running."""
    messages = [*(m for m in messages[:-1] if m != Message("assistant")), messages[-1]]
    turns: list[Message] = []
    for role, group in groupby(messages, lambda message: message.role):
        run = list(group)
        if role == "user" and turns and turns[-1].role == "tool":
            turns.append(Message("assistant", ("…",)))
        turns += run if role == "tool" else [_joined(run)]
    start = int(turns[0].role == "system")
    if turns[start].role != "user":
        turns.insert(start, Message("user"))
    return turns


def _ids(messages: History) -> set[str]:
    return {call.id for message in messages for call in message.calls}


def _result_as_text(result: Message) -> Message:
    texts = list(result.texts)
    texts[0] = "<tool_response>\n" + texts[0]
    texts[-1] += "\n</tool_response>"
    return Message("user", tuple(texts))


def _joined(messages: History) -> Message:
    runs: list[list[str]] = [[]]
    for message in messages:
        runs[-1].append(message.texts[0])
        runs += [[text] for text in message.texts[1:]]
    return replace(
        messages[0],
        texts=tuple("\n\n".join(filter(None, run)) for run in runs),
        reasoning="\n\n".join(message.reasoning for message in messages if message.reasoning),
        calls=tuple(call for message in messages for call in message.calls),
    )
