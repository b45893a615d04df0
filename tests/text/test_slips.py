"""What models really write: a call is recovered if its meaning is plain, and never invented."""

import pytest

from tests.text.support import LIMIT, STRING, Read, read, read_every_split, tool
from tools import fuzz

SAVE = tool("save", ["path"], path=STRING, text=STRING, count={"type": "integer"})
TOOLS = [SAVE, tool("look-up", text=STRING)]
SAVED = ("save", {"path": "a"})
JSON = '{"name": "save", "arguments": {"path": "a"}}'
HERMES = f"<tool_call>\n{JSON}\n</tool_call>"


def ask(codec, reasoning=False, **options):
    return codec.prompt("Go.", limit=LIMIT, tools=TOOLS, reasoning=reasoning, **options)


def xml(body):
    return f"<tool_call>\n<function=save>\n{body}</function>\n</tool_call>"


def parameter(key, value):
    return f"<parameter={key}>\n{value}\n</parameter>\n"


PATH = parameter("path", "a")


@pytest.mark.parametrize(
    ("body", "rest"),
    [
        ("<parameter=path>\na\n" + parameter("text", "b"), {"text": "b"}),
        ("<parameter=path>\na\n<parameter=text>\nb\n", {"text": "b"}),
        ("<parameter=path>a<parameter=count>3", {"count": 3}),
        (PATH + parameter('"count"', 3), {"count": 3}),
        (PATH + '<parameter name="count">3</parameter>', {"count": 3}),
        (parameter("count", "") + PATH, {}),
        (PATH + "<parameter=count></parameter>" + parameter("text", ""), {"text": ""}),
    ],
)
def test_tags_that_are_left_open_quoted_or_empty(family, body, rest):
    reply = read_every_split(ask(family("qwen3_coder")), xml(body))
    assert reply == Read("", "", (("save", {"path": "a"} | rest),))


@pytest.mark.parametrize(
    "text",
    [
        'end = "</parameter>"',
        "a\n</parameter>\nb",
        "ends with </parameter>",
        'tags = ["<parameter=count>", "</function>", "</tool_call>"]',
        'tail = "</parameter></function>"',
        xml(parameter("other", "x") + parameter("another", "y")),
        xml(parameter("count", "x")) + "\nThat was a call.",
    ],
)
def test_a_value_may_hold_the_markup(family, text):
    for body in (PATH + parameter("text", text), parameter("text", text) + PATH):
        reply = read_every_split(ask(family("qwen3_coder")), xml(body))
        assert reply == Read("", "", (("save", {"path": "a", "text": text}),))


def test_under_a_grammar_no_tag_is_taken_to_be_missing(family):
    text = "a\n<parameter=count>\nb"
    prompt = ask(family("qwen3_coder"), tool_choice="required")
    assert read(prompt, xml(parameter("path", text))).calls == (("save", {"path": text}),)


@pytest.mark.parametrize(
    "schema",
    [
        {"oneOf": [STRING, {"type": "null"}]},
        {"allOf": [{"$ref": "#/$defs/a~1b"}]},
        {"anyOf": [{"oneOf": [{"$ref": "#/$defs/a~1b"}, {"type": "boolean"}]}, {"type": "null"}]},
        {"type": ["string", "integer"]},
        {"type": ["number", "string"]},
        {"oneOf": [{"const": f"1.{minor}"} for minor in range(300)]},
    ],
)
def test_a_string_stays_one_however_its_type_is_reached(family, schema):
    definition = tool("save", path=schema)
    definition["function"]["parameters"]["$defs"] = {"a/b": {"type": ["string", "null"]}}
    prompt = family("qwen3_coder").prompt("Go.", limit=LIMIT, tools=[definition])
    assert read(prompt, xml(parameter("path", "1.10"))).calls == (("save", {"path": "1.10"}),)


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (r'{"text": "\w+\.\n"}', "\\w+\\.\n"),
        (r'{"text": "C:\users \u00e9 \ud83d\ude00 \ud83d"}', r"C:\users é 😀 \ud83d"),
        ('{"text": "say "hi" and f({"a": "b"})"}', 'say "hi" and f({"a": "b"})'),
        (r"""{'text': 'it\'s "Bo's"'}""", "it's \"Bo's\""),
        ('{text: "a",}', "a"),
        ('{"text": [True, None, -1.5e3,]}', [True, None, -1500.0]),
    ],
)
def test_json_that_is_not_quite(family, arguments, text):
    for call in ('{"name": "save", "arguments": %s}', '{"arguments": %s, "name": "save"}'):
        reply = read_every_split(
            ask(family("qwen2_5")), f"<tool_call>{call % arguments}</tool_call>"
        )
        assert reply == Read("", "", (("save", {"text": text}),))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("llama3_1", JSON),
        ("llama3_1", f'{{"type": "function", "function": {JSON}}}'),
        ("qwen2_5", HERMES.replace("arguments", "parameters")),
        ("qwen2_5", HERMES.replace('{"name', '{"id": "call_7", "name')),
        ("qwen2_5", HERMES.replace("}}", '}, "id": 7}')),
        ("qwen2_5", HERMES.replace("}}", "}}}")),
        ("qwen2_5", HERMES.replace("}}", "")),
        ("qwen2_5", f"<tool_call>[{JSON}]</tool_call>"),
        ("qwen2_5", xml(PATH)),
        ("qwen3_coder", HERMES),
        ("qwen3_coder", xml(PATH).replace("=save", '="save"')),
        ("glm4_7", HERMES),
        ("glm4_7", "<tool_call>save<arg_key>path</arg_key><arg_value>a</tool_call>"),
        ("mistral_medium_3_5", f'[TOOL_CALLS][{JSON[:-1]}, "id": "a1b2c3d4e"}}]'),
        ("mistral_medium_3_5", '[TOOL_CALLS]save{"path": "a"}'),
        ("own ids", '<|acts|><|act|>save<|args|>{"path": "a"}<|acted|><|done|>'),
        ("numbered", f"<|acts|>[{JSON}]<|done|>"),
        (
            "deepseekv3_v2",
            '<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>save<｜tool▁sep｜>{"path": "a"}'
            "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        ),
        (
            "deepseek_v32",
            '<｜DSML｜tool_calls>\n<｜DSML｜invoke name="save">\n<｜DSML｜parameter name="path" '
            'string="true">a</｜DSML｜parameter>\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>',
        ),
    ],
)
def test_another_usual_key_id_or_wrapper(family, name, text):
    assert read_every_split(ask(family(name)), text) == Read("", "", (SAVED,))


def test_a_strict_tool_cannot_be_reached_by_a_siblings_spelling(family):
    strict = {"type": "function", "function": SAVE["function"] | {"strict": True}}
    prompt = family("qwen2_5").prompt("Go.", limit=LIMIT, tools=[strict])
    text = "<function=save></function>"
    assert read(prompt, text) == Read(text)


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("gemma4", "<|tool_call>call:look-up{text:'a, b: c'}<tool_call|>", "a, b: c"),
        ("gemma4", '<|tool_call>call:look-up{text="a"}<tool_call|>', "a"),
        ("lfm2_2_5", '<|tool_call_start|>[look-up(text="a\nb")]<|tool_call_end|>', "a\nb"),
        ("lfm2_2_5", "<|tool_call_start|>[look-up(text='f('a', 'b')')]", "f('a', 'b')"),
        ("lfm2_2_5", '<|tool_call_start|>[look-up(text="""a "b"\\x21""")]', 'a "b"!'),
    ],
)
def test_other_quotes_in_gemmas_and_pythons_spelling(family, name, text, value):
    expected = Read("", "", (("look-up", {"text": value}),))
    assert read_every_split(ask(family(name)), text) == expected


def test_a_call_that_ends_an_unclosed_thought_and_the_turn_is_a_call(family):
    prompt = ask(family("qwen3_5_think"), reasoning=True)
    call = xml(PATH)
    assert read_every_split(prompt, f"So. {call}\n{call}\n") == Read("", "So.", (SAVED, SAVED))
    assert read(prompt, f"{call} No: {call}") == Read("", f"{call} No:", (SAVED,))
    for thought in (f"{call}\nOr not.", call[:50], call.replace("save", "wipe")):
        assert read_every_split(prompt, thought) == Read("", thought.rstrip())
        assert read(prompt, f"{thought}</think>Done.") == Read("Done.", thought.rstrip())
    assert read(prompt, call, cut=True) == Read("", call)
    assert read(prompt, f"{call}</think>") == Read("", call)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen2_5", f"Write `<tool_call>{JSON}</tool_call>` to save."),
        ("qwen2_5", f"It looks like {HERMES}, you see."),
        ("qwen2_5", f"Like this:\n```\n{HERMES}\n```\nShall I?"),
        ("qwen3_coder", 'The tags "<function=save></function>" make a call.'),
        ("glm4_7", "Wrap calls in <tool_call> and </tool_call> tags."),
        ("llama3_1", f"You could send {JSON} to do that."),
        ("words", 'Doing: [{"name": "Ada", "arguments": {}}]'),
    ],
)
def test_quoted_call_syntax_is_text(family, name, text):
    assert read_every_split(ask(family(name)), text) == Read(text)


@pytest.mark.parametrize("before", ["I will save it. ", "Run:\n```sh\nls\n```\n", "A `b.\n"])
def test_a_call_after_words_or_code_is_still_a_call(family, before):
    reply = read_every_split(ask(family("qwen2_5")), before + HERMES)
    assert reply == Read(before.rstrip(), "", (SAVED,))


def test_stray_words_in_a_channel_header(family):
    prompt = ask(family("gptoss"), reasoning=True)
    thought = "<|channel|>analysis code<|message|>Hm.<|end|><|start|>assistant<|channel|>"
    for header in ("final json", "final <|constrain|>json", "assistant final", "commentary note"):
        assert read_every_split(prompt, f"{thought}{header}<|message|>Yes.") == Read("Yes.", "Hm.")
    for header in ("commentary json to=functions.save", "final to=functions.save code"):
        reply = read_every_split(prompt, f'{thought}{header}<|message|>{{"path": "a"}}')
        assert reply == Read("", "Hm.", (SAVED,))


def test_a_header_tells_an_unknown_tools_call_from_an_answer_in_json(family):
    prompt = ask(family("gptoss"), reasoning=True)
    call = " to=functions.wipe<|channel|>commentary json<|message|>{}"
    assert read_every_split(prompt, call) == Read("", "", (("wipe", {}),))
    prompt = ask(family("inkling"), reasoning=True)
    answer = f"<|content_text|>A.<|end_message|><|message_model|><|content_text|>{JSON}"
    assert read_every_split(prompt, answer) == Read(f"A.{JSON}")


def test_a_short_fuzz_finds_nothing():
    assert fuzz.run("tool-calls", seed=0, rounds=60) == []


@pytest.mark.parametrize("written", ["functions_save_1", "functions_save:1", "functions.save_1"])
def test_kimis_call_id_in_a_clients_spelling(family, written):
    text = f'<|act|>{written}<|args|>{{"path": "a"}}<|acted|>'
    for template in ("own ids", "id for name"):  # Kimi K2's two ways
        assert read_every_split(ask(family(template)), text) == Read("", "", (SAVED,))
