"""Frames, run by llguidance: whatever they allow must read back as a valid reply."""

import functools
import json
import random

import jsonschema
import numpy as np
import pytest

from mlxrt.api.options import Options
from mlxrt.errors import GrammarError
from mlxrt.grammar.matcher import Constraint, Grammars
from mlxrt.runtime.constraints import compile_grammar
from tests.text.made_up import SYNTAXES
from tests.text.support import (
    ARGUMENTS,
    FORMATS,
    LIMIT,
    STRING,
    TOOLS,
    Read,
    as_the_model_writes,
    drain,
    tool,
)

SHORT = {"type": "string", "maxLength": 6}
POINT = {"type": "object", "properties": {"x": {"enum": [1, 2]}, "y": SHORT}, "required": ["y"]}
STRICT = tool(
    "book",
    ["city", "nights", "where", "code"],
    note={"anyOf": [SHORT, {"type": "null"}]},
    city={"type": "string", "minLength": 1, "maxLength": 5},
    nights={"type": "integer", "minimum": 1, "maximum": 30},
    room={"enum": ["1", "double"]},
    code={"type": "string", "pattern": "^[a-c]{2}/[0-9]$"},
    where={"$ref": "#/$defs/Point"},
    flags={"type": "array", "items": {"type": "boolean"}},
    free=STRING,
)
STRICT["function"]["parameters"]["$defs"] = {"Point": POINT}
PERSON = {"type": "object", "properties": {"name": SHORT}, "required": ["name"]}
SPELLINGS = [
    *((name, "special") for name in (*FORMATS, "smollm2")),
    *((name, "added") for name in ("qwen3", "qwen3_5_think", "glm4_7", "deepseek_v32")),
    *((name, "plain") for name in ("qwen3_5_think", "gemma4", "gptoss", "llama3_1")),
]
OTHER_SPELLINGS = [(name, "special") for name in ("lfm2_2_5", "foreign", *SYNTAXES)]


@functools.cache
def grammars(codec):
    return Grammars(codec.hf_tokenizer, codec.vocab_size, codec.end_tokens)


def matcher_for(codec, prompt, **constraint):
    return grammars(codec).matcher(Constraint.of(**constraint), prompt.frame(bool(constraint)))


def accepts(codec, prompt, text, **constraint):
    tokens = [*codec.encode(text), codec.hf_tokenizer.eos_token_id]
    return matcher_for(codec, prompt, **constraint).allowed_prefix(tokens) == len(tokens)


def wander(codec, prompt, seed, opening="", **constraint):
    """A random reply that the grammar allows, steered towards closing whatever is open."""
    matcher, generator = matcher_for(codec, prompt, **constraint), random.Random(seed)
    for token in (tokens := codec.encode(opening) if opening else []):
        matcher.commit(token)
    layout = prompt.layout
    closers = ['<|"|>', '"', "]", "}", layout.thinking.close if layout.thinking else "}"]
    closers += [getattr(layout.calls.arguments, "close", "}")]
    closers = [codec.encode(closer) for closer in closers]
    while len(tokens) < 3000:
        bits = np.unpackbits(np.frombuffer(matcher.mask(), np.uint8), bitorder="little")
        allowed = np.flatnonzero(bits).tolist()
        if codec.end_tokens & set(allowed) and (
            len(allowed) <= len(codec.end_tokens) or generator.random() < 0.7
        ):
            reader = codec.reader(prompt, constrained=bool(constraint))
            return drain(reader, tokens), codec.decode(tokens)
        step = [generator.choice([token for token in allowed if token not in codec.end_tokens])]
        if len(allowed) > 30 and generator.random() < 0.5:
            fitting = [one for one in closers if matcher.allowed_prefix(one) == len(one)]
            step = generator.choice(fitting or [step])
        for token in step:
            matcher.commit(token)
        tokens += step
    raise AssertionError(f"no end in sight: {codec.decode(tokens)}")


@pytest.mark.parametrize(("name", "markers"), [*SPELLINGS, *OTHER_SPELLINGS])
def test_a_required_call_always_arrives_with_valid_arguments(family, name, markers):
    codec = family(name, markers)
    prompt = codec.prompt("Go.", limit=LIMIT, tools=[STRICT, TOOLS[1]], tool_choice="book")
    for seed in range(3):
        reply, text = wander(codec, prompt, seed)
        assert reply.calls and reply.text == "", text
        for called, arguments in reply.calls:
            assert called == "book"
            jsonschema.validate(arguments, STRICT["function"]["parameters"])


@pytest.mark.parametrize("name", sorted(set(FORMATS) - {"gptoss"}))
def test_the_frame_allows_what_the_template_writes(family, name):
    codec = family(name)
    arguments = {key: ARGUMENTS[key] for key in ("code", "count", "digits", "word")}
    calls = [("edit", arguments), ("clock", {})][: 1 if name == "llama3_1" else 2]
    if "deepseek" in name:
        arguments["code"] = "x"  # These take arguments as text, and json.dumps escapes the emoji.
    text = as_the_model_writes(codec, name, calls)[1]
    text = " " + text if name == "muse_spark" else text
    options = {"tools": TOOLS, "tool_choice": "required", "reasoning": False}
    prompt = codec.prompt("Go.", limit=LIMIT, **options)
    assert accepts(codec, prompt, text), text
    assert not accepts(codec, prompt, text.replace("edit", "wipe"))
    assert not accepts(codec, prompt, text.replace("-3", "x"))
    assert not accepts(codec, prompt, "Hello")
    single = codec.prompt("Go.", limit=LIMIT, parallel_tool_calls=False, **options)
    assert accepts(codec, single, text) == (len(calls) == 1)


def strictly(definition):
    return definition | {"function": definition["function"] | {"strict": True}}


@pytest.mark.parametrize("name", sorted(set(FORMATS) - {"gptoss"}))
def test_strict_binds_only_a_call_to_that_tool(family, name):
    codec = family(name)
    arguments = {"code": "x", "count": -3, "word": "null"}
    text = as_the_model_writes(codec, name, [("edit", arguments)])[1]
    text = " " + text if name == "muse_spark" else text
    strict, loose = (
        codec.prompt("Go.", limit=LIMIT, tools=tools, reasoning=False)
        for tools in ([strictly(TOOLS[0]), TOOLS[1]], [TOOLS[0], strictly(TOOLS[1])])
    )
    assert strict.tokens == codec.prompt("Go.", limit=LIMIT, tools=TOOLS, reasoning=False).tokens
    header = " to=user<|message|>" if name == "muse_spark" else ""
    for prompt in (strict, loose):
        assert accepts(codec, prompt, header + "Any {text}, to=1 <b>\n")
        assert accepts(codec, prompt, text)
        assert header or accepts(codec, prompt, "Let me see.\n" + text)
        assert not accepts(codec, prompt, text.replace("edit", "wipe"))
        assert accepts(codec, prompt, text.replace("-3", "true")) == (prompt is loose)


@pytest.mark.parametrize(("name", "markers"), [*SPELLINGS, *OTHER_SPELLINGS])
def test_a_strict_call_that_has_opened_arrives_with_valid_arguments(family, name, markers):
    codec = family(name, markers)
    prompt = codec.prompt("Go.", limit=LIMIT, tools=[strictly(STRICT)], reasoning=False)
    calls = prompt.layout.calls
    opened = calls.section[0] + calls.opening("book").partition("book")[0] + "book"
    reply, text = wander(codec, prompt, 0, opened)
    assert reply.calls, text
    for _, arguments in reply.calls:
        jsonschema.validate(arguments, STRICT["function"]["parameters"])


@pytest.mark.parametrize("markers", ["special", "added"])
def test_strict_leaves_reasoning_free(family, markers):
    codec = family("qwen3", markers)
    prompt = codec.prompt("Go.", limit=LIMIT, tools=[strictly(TOOLS[1])])
    call = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
    for reply in ("", "Hello", call, f"{call}\n{call}"):
        assert accepts(codec, prompt, "<think>\nHm.\n</think>\n\n" + reply)


def test_gpt_oss_reasons_then_calls_or_answers_in_its_channels(family):
    codec = family("gptoss")
    prompt = codec.prompt("Go.", limit=LIMIT, tools=TOOLS)
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>"
    call = "commentary to=functions.clock <|constrain|>json<|message|>{}"
    assert accepts(codec, prompt, thought + call, choices=["yes"])
    assert accepts(codec, prompt, thought + "final<|message|>yes", choices=["yes"])
    assert not accepts(codec, prompt, thought + "final<|message|>no", choices=["yes"])


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_coder", "gemma4"])
def test_a_recursive_schema_is_enforced(family, name):
    child = {"anyOf": [{"$ref": "#/$defs/Node"}, {"type": "null"}]}
    node = {"type": "object", "properties": {"left": child, "next": child}, "required": ["next"]}
    definition = tool("plant", ["tree"], tree={"$ref": "#/$defs/Node"})
    definition["function"]["parameters"]["$defs"] = {"Node": node}
    prompt = family(name).prompt("Go.", limit=LIMIT, tools=[definition], tool_choice="required")
    for seed in range(3):
        arguments = wander(family(name), prompt, seed)[0].calls[0][1]
        jsonschema.validate(arguments, definition["function"]["parameters"])


def test_gemma_is_forced_into_its_own_spelling(family):
    codec = family("gemma4")
    prompt = codec.prompt("Go.", limit=LIMIT, tools=[STRICT], tool_choice="required")
    text = "<|tool_call>call:book{city:'Oslo',code:'ab/1',nights:2,where:{y:'z'}}<tool_call|>"
    assert accepts(codec, prompt, text.replace("'", '<|"|>'))


@pytest.mark.parametrize(("name", "markers"), SPELLINGS)
def test_beside_a_schema_the_reply_is_a_call_or_a_valid_answer(family, name, markers):
    codec = family(name, markers)
    prompt = codec.prompt("Go.", limit=LIMIT, tools=[TOOLS[1]])
    kinds = set()
    for seed in range(40):
        reply, text = wander(codec, prompt, seed, schema=PERSON)
        if reply.calls:
            assert reply.text == "" and set(dict(reply.calls)) == {"clock"}, text
        else:
            jsonschema.validate(json.loads(reply.text), PERSON)
        kinds.add(bool(reply.calls))
        if len(kinds) == 2 and seed > 4:
            break
    assert kinds == {True, False}


@pytest.mark.parametrize("markers", ["special", "added", "plain"])
def test_a_grammar_binds_only_after_an_open_thought_closes(family, markers):
    codec = family("qwen3_5_think", markers)
    prompt = codec.prompt("Go.", limit=LIMIT)
    assert accepts(codec, prompt, "Any {text} <b>\n</think>\n\nyes", choices=["yes"])
    assert not accepts(codec, prompt, "yes", choices=["yes"])
    assert not accepts(codec, prompt, "Hm.</think>\n\nno", choices=["yes"])
    assert not accepts(codec, prompt, "Hm.</think>\n\nno</think>\n\nyes", choices=["yes"])


def test_a_constrained_answer_reaches_the_user_unaltered(family):
    codec = family("qwen3")
    prompt = codec.prompt("Go.", limit=LIMIT, tools=TOOLS)
    answer = ' \n</think><tool_call>\n{"name": "clock", "arguments": {}} '
    for thought in ("", "<think>\nHm.\n</think>\n\n"):
        reply = drain(codec.reader(prompt, constrained=True), codec.encode(thought + answer))
        assert reply == Read(answer, "Hm." if thought else "")


def test_no_frame_where_none_is_needed(family):
    assert family("qwen3").prompt("Go.", limit=LIMIT, tools=TOOLS).frame(False) is None
    assert family("qwen3").prompt("Go.", limit=LIMIT, reasoning=False).frame(True) is None
    assert family("qwen3_instruct_2507_v2").prompt("Go.", limit=LIMIT).frame(True) is None


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_coder", "gemma4"])
def test_what_cannot_be_enforced_is_refused_by_name(family, name):
    tools = [tool("set", ["value"], value={"type": "string", "not": {"const": "x"}})]
    prompt = family(name).prompt("Go.", limit=LIMIT, tools=tools, tool_choice="required")
    with pytest.raises(GrammarError, match="'not'"):
        matcher_for(family(name), prompt)


@pytest.mark.parametrize(("name", "also"), [("qwen2_5", ()), ("qwen3_coder", ("maxProperties",))])
def test_a_tool_that_is_not_strict_loses_only_what_its_format_cannot_enforce(family, name, also):
    tools = [tool("set", ["value"], value={"enum": ["yes", "no"], "not": {"const": "x"}})]
    tools[0]["function"]["parameters"]["maxProperties"] = 1
    codec = family(name)
    prompt = codec.prompt("Go.", limit=LIMIT, tools=tools, tool_choice="required")
    _, matcher, unenforced = compile_grammar(grammars(codec), Options.of({}), prompt)
    assert unenforced == (*also, "not")
    written = b""
    while not written.endswith((b"yes", b"no")) and not matcher.finished:
        lowest = np.unpackbits(np.frombuffer(matcher.mask(), np.uint8), bitorder="little").argmax()
        matcher.commit(int(lowest))
        written += codec.token_bytes(int(lowest))
    assert b"value" in written and not matcher.finished  # the enum still holds


def test_a_grammar_beside_calls_in_a_foreign_format_is_refused(family):
    with pytest.raises(GrammarError, match="tool_choice"):
        family("foreign").prompt("Go.", limit=LIMIT, tools=TOOLS).frame(True)
