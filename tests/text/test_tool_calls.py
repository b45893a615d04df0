"""The streaming parser, against calls written by the real templates."""

import random

import pytest

from tests.text.support import (
    ARGUMENTS,
    FORMATS,
    LIMIT,
    STRING,
    TOOLS,
    Read,
    as_the_model_writes,
    read,
    read_every_split,
    tool,
)

ONE_CALL_ONLY = {"llama3_1", "gptoss"}
EDIT = ("edit", ARGUMENTS)
CLOCK = ("clock", {})
HERMES_CLOCK = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'


def ask(codec, tools=TOOLS, **options):
    return codec.prompt("Go.", limit=LIMIT, tools=tools, **options)


@pytest.mark.parametrize("name", FORMATS)
def test_rendered_calls_parse_back_at_every_split(family, name):
    turns = [(EDIT,), (CLOCK,)] if name in ONE_CALL_ONLY else [(EDIT, CLOCK)]
    for calls in turns:
        prompt, text = as_the_model_writes(family(name), name, calls)
        assert read_every_split(prompt, text) == Read("", "", calls)


@pytest.mark.parametrize("name", FORMATS)
def test_a_cut_call_is_whole_or_absent(family, name):
    prompt, text = as_the_model_writes(family(name), name, [EDIT])
    for length in range(len(text)):
        reply = read(prompt, [text[:length]], cut=True)
        assert reply.calls in ((), (EDIT,))
        if "if a" in text[:length]:
            assert reply.text == "", length
        if "word" not in text[:length]:
            assert reply.calls == ()


@pytest.mark.parametrize("name", FORMATS)
def test_arguments_stream_before_the_call_ends(family, name):
    codec = family(name)
    prompt, text = as_the_model_writes(codec, name, [EDIT])
    reader = codec.reader(prompt)
    deltas = map(reader.feed, codec.encode(text[: text.index("return")]))
    assert "if a < b" in "".join(part.arguments for d in deltas for part in d.tool_calls)


@pytest.mark.parametrize("name", FORMATS)
def test_damaged_calls_never_raise_and_read_the_same_at_any_split(family, name):
    prompt, text = as_the_model_writes(family(name), name, [EDIT])
    generator = random.Random(0)
    for _ in range(40):
        start, end = sorted(generator.choices(range(len(text)), k=2))
        damaged = (
            text[:start] + generator.choice(["", '"', "\\", "}", "<", text[:end]]) + text[end:]
        )
        cut = generator.random() < 0.3
        assert read(prompt, damaged, cut=cut) == read(prompt, [damaged], cut=cut), damaged


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen2_5", '<tool_call>\n{"name": "edit", "arguments": {"code": "x"}'),
        ("qwen2_5", '<tool_call>{"arguments": {"code": "x"}, "name": "edit"}</tool_call>'),
        ("qwen2_5", r'<tool_call>{"name": "edit", "arguments": "{\"code\": \"x\"}"}</tool_call>'),
        ("qwen3_coder", "<tool_call>\n<function=edit>\n<parameter=code>\nx\n</parameter>\n"),
        ("qwen3_coder", "<function=edit><parameter=code>x</parameter></function>"),
        ("glm4_7", "<tool_call>edit<arg_key>code</arg_key><arg_value>x</arg_value>"),
        ("gemma4", '<|tool_call>call:edit{"code": "x"}'),
        (
            "llama3_1",
            '<|python_tag|>{"type": "function", "name": "edit", "parameters": {"code": "x"}}',
        ),
        ("mistral_medium_3_5", '[TOOL_CALLS]edit[CALL_ID]a1b2c3d4e[ARGS]{"code": "x"}'),
        (
            "gptoss",
            '<|channel|>commentary to=functions.edit <|constrain|>json<|message|>{"code":"x"}',
        ),
    ],
)
def test_missing_end_markers_and_other_spellings(family, name, text):
    prompt = ask(family(name), reasoning=False)
    assert read_every_split(prompt, text) == Read("", "", (("edit", {"code": "x"}),))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen2_5", "Wrap calls in <tool_call> and </tool_call> tags. "),
        ("qwen2_5", '<tool_call>\n{"name": "edit", "arguments": {"code": oops}}\n</tool_call> So.'),
        ("qwen2_5", '<tool_call>\n{"name": "edit", "arguments": {"count": NaN}}\n</tool_call>'),
        ("qwen2_5", '<tool_call>\n{"name": "edit", "arguments": {"code": "unfinished'),
        ("qwen2_5", "It ends in <tool_"),
        ("qwen3_coder", "<tool_call>\n<function=edit>\nnonsense\n</function>"),
        ("glm4_7", "Use <tool_call> tags for that"),
        ("llama3_1", '{"name": "Ada", "parameters": {"age": 36}}'),
        ("llama3_1", '{"name": "Ada", "age": 36}'),
        ("gemma4", "<|tool_call>call:edit{code:<oops>}<tool_call|>"),
        ("lfm2_2_5", "<|tool_call_start|>not Python<|tool_call_end|> at all"),
    ],
)
def test_what_only_looks_like_a_call_stays_text(family, name, text):
    assert read_every_split(ask(family(name), reasoning=False), text) == Read(text)


def test_text_around_calls_is_kept_without_their_padding(family):
    reply = read_every_split(ask(family("qwen2_5")), f"First.\n{HERMES_CLOCK}\n{HERMES_CLOCK}\n")
    assert reply == Read("First.", "", (CLOCK, CLOCK))


def test_a_raw_newline_in_a_json_string_is_repaired(family):
    text = '<tool_call>{"name": "edit", "arguments": {"code": "a\nb"}}</tool_call>'
    assert read(ask(family("qwen2_5")), text).calls == (("edit", {"code": "a\nb"}),)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (STRING, "null", "null"),
        (STRING, '"quoted"', '"quoted"'),
        ({"type": ["string", "null"]}, "null", None),
        ({"anyOf": [STRING, {"type": "null"}]}, "123", "123"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/Code"}, "007", "007"),
        ({"$ref": "#/$defs/Code"}, "7", "7"),
        ({"$ref": "#/properties/value"}, "7", 7),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": "integer"}, "many", "many"),
        ({}, "1.5", 1.5),
    ],
)
def test_xml_values_are_typed_by_the_schema(family, schema, text, value):
    definition = tool("set", value=schema)
    definition["function"]["parameters"]["$defs"] = {"Code": STRING}
    reply = f"<tool_call>\n<function=set>\n<parameter=value>\n{text}\n</parameter>\n</function>"
    assert read(ask(family("qwen3_coder"), [definition]), reply).calls == (
        ("set", {"value": value}),
    )


def test_other_formats_go_to_mlx_lms_parsers(family):
    block = '<invoke name="edit"><parameter name="code">x</parameter></invoke>'
    text = f"Sure.<minimax:tool_call>{block}</minimax:tool_call>"
    assert read_every_split(ask(family("foreign")), text) == Read(
        "Sure.", "", (("edit", {"code": "x"}),)
    )


def test_pythonic_calls_are_read(family):
    text = 'Sure.<|tool_call_start|>[edit(code="x", count=2)]<|tool_call_end|>'
    expected = Read("Sure.", "", (("edit", {"code": "x", "count": 2}),))
    assert read_every_split(ask(family("lfm2_2_5")), text) == expected


def test_tool_syntax_in_reasoning_is_not_a_call(family):
    reply = read_every_split(ask(family("qwen3")), f"<think>\n{HERMES_CLOCK}\n</think>\n\nNo.")
    assert reply == Read("No.", HERMES_CLOCK)


def test_choice_none_and_no_tools_give_no_calls(family):
    for options in ({"tool_choice": "none"}, {"tools": None}):
        assert read(ask(family("qwen2_5"), **options), HERMES_CLOCK) == Read(HERMES_CLOCK)


def test_only_the_first_call_counts_when_parallel_calls_are_off(family):
    prompt = ask(family("qwen2_5"), parallel_tool_calls=False)
    assert read(prompt, HERMES_CLOCK * 2) == Read("", "", (CLOCK,))


def test_stop_strings_do_not_reach_into_calls(family):
    prompt = ask(family("qwen2_5"))
    assert read_every_split(prompt, f"cl{HERMES_CLOCK}", stop=["clock"]) == Read("cl", "", (CLOCK,))
    assert read_every_split(prompt, f"a.{HERMES_CLOCK}", stop=["."]) == Read("a", "", (), ".")


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_coder", "gemma4", "llama3_1", "deepseek_v32"])
def test_a_call_cut_in_its_opening_leaves_no_markup_in_the_text(family, name):
    for choice in ("required", "auto")[: 1 if name == "llama3_1" else 2]:
        options = {"tools": TOOLS, "tool_choice": choice, "reasoning": False}
        prompt = family(name).prompt("Go.", limit=LIMIT, **options)
        calls = prompt.layout.calls
        opening = calls.section[0] + calls.openings[0].replace("NAME", "edit")
        for end in range(1 if choice == "required" else len(calls.starts[0]), len(opening)):
            assert read(prompt, opening[:end], cut=True) == Read(""), opening[:end]
