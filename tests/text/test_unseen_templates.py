"""Templates that no table knows: their syntax and quirks are found from what they render."""

import re

import pytest

from mlxrt.text.formats.families import CALL_FORMATS, GENERIC
from tests.text.made_up import MADE_UP, QUIRKS, SYNTAXES
from tests.text.support import (
    LIMIT,
    STRING,
    Read,
    call,
    codec_for,
    read_every_split,
    rendered,
    says,
    tool,
)
from tools import survey


@pytest.mark.parametrize("name", sorted({*SYNTAXES, *QUIRKS} - {"id for name"}))
def test_a_made_up_template_passes_the_survey(name):
    assert survey.survey(MADE_UP[name]) == ([], [])


@pytest.mark.parametrize("name", ["gemma4", "gptoss", "lfm2_2_5", "olmo3_instruct", "inkling"])
def test_a_real_template_passes_the_survey(family, name):
    assert [check(family(name)) for check in survey.CHECKS.values()] == [[]] * 4


def test_the_survey_tells_our_faults_from_the_templates_defects():
    assert survey.survey(MADE_UP["writes no calls"]) == ([], ["it writes no calls"])
    faults, defects = survey.survey(MADE_UP["foreign"])
    assert faults and not defects


@pytest.mark.parametrize("name", SYNTAXES)
def test_its_own_syntax_is_used_and_no_other_is_taught(family, name):
    prompt = family(name).prompt("Go.", limit=LIMIT, tools=survey.TOOLS, tool_choice="required")
    assert prompt.layout.calls not in (GENERIC, *CALL_FORMATS.values())
    assert "You can call" not in family(name).decode(prompt.tokens)


def test_an_end_of_turn_that_looks_like_no_marker_is_no_part_of_a_call():
    codec = codec_for(MADE_UP["tags"].replace("<|over|>", "[e~["))
    calls = codec.prompt("Go.", limit=LIMIT, tools=survey.TOOLS).layout.calls
    assert calls.section == ("<x:calls>\n", "\n</x:calls>")


def test_a_template_that_writes_no_calls_gets_them_in_the_syntax_that_it_names(family):
    text = rendered(family("writes no calls"), survey.LOOP[:7], tools=survey.TOOLS)
    assert '<|tool_call|>[{"name": "save", "arguments": {"text": "zThird"}}]<|over|>' in text
    assert "<|turn|>tool\nzSavedAgain" in text and "You can call" not in text


@pytest.mark.parametrize(("name", "numbers"), [("own ids", "010"), ("id for name", "012")])
def test_results_carry_the_ids_that_the_template_gives_their_calls(family, name, numbers):
    text = rendered(family(name), survey.LOOP, tools=survey.TOOLS)
    expected = [
        f"functions.{n}:{i}" for n, i in zip(("save", "look-up", "save"), numbers, strict=True)
    ]
    assert re.findall(r"<\|act\|>(.*?)<", text) == re.findall(r"From (\S+): ", text) == expected


def test_an_id_that_a_client_uses_twice_is_made_unique(family):
    turn = [says("assistant", "", tool_calls=[call("save", {})]), says("tool", "Done.")]
    text = rendered(family("list"), [says("user", "Go."), *turn * 3])
    assert len(set(re.findall(r'"id": "(\w+)"', text))) == 3


@pytest.mark.parametrize("name", ["gptoss", "plan"])
def test_reasoning_and_text_within_a_tool_loop_are_both_kept(family, name):
    text = rendered(family(name), survey.LOOP[:7], tools=survey.TOOLS)
    assert -1 < text.find("zThought") < text.find("zText") < text.find("zFirst")


def test_own_thinking_tags_are_reasoning_and_can_be_switched_off(family):
    codec = family("own thinking")
    prompt = codec.prompt("Go.", limit=LIMIT, reasoning=True)
    assert read_every_split(prompt, "<x:muse>Hm.</x:muse>\nYes.") == Read("Yes.", "Hm.")
    assert rendered(codec, "Go.", reasoning=False).endswith("assistant\n<x:muse></x:muse>")


def test_what_a_model_writes_round_an_answer_is_not_text(family):
    prompt = family("plan").prompt("Go.", limit=LIMIT)
    assert read_every_split(prompt, "<|plan|>Hm.<|planned|><|say|>Yes.") == Read("Yes.", "Hm.")
    prompt = family("wrapped answer").prompt("Go.", limit=LIMIT)
    assert read_every_split(prompt, "<reply>\nYes.\n</reply>") == Read("Yes.")
    codec = family("call as a turn")
    assert codec.encode("<|over|>")[0] not in codec.end_tokens
    assert read_every_split(codec.prompt("Go.", limit=LIMIT), "Yes.<|over|>") == Read("Yes.")


@pytest.mark.parametrize("name", ["gemma4", "gptoss", "signatures"])
def test_awkward_schemas_render_whole(family, name):
    node = {"type": "object", "properties": {"zNext": {"$ref": "#/$defs/Node"}}}
    definition = tool(
        "plant",
        zTree={"$ref": "#/$defs/Node"},
        zSize={"type": "string", "enum": ["zBig", "zSmall"], "default": 7001},
        zAge={"oneOf": [{"type": "integer"}, {"const": "zOld"}], "default": 7002},
        zRate={"enum": [7003, 7004.5, None]},
        zAnything=True,
    )
    definition["function"]["parameters"]["$defs"] = {"Node": node}
    text = rendered(family(name), "Go.", tools=[definition])
    assert survey.missing(text, definition) == []
    assert "You can call" not in text and 'type:<|"|><|"|>' not in text


@pytest.mark.parametrize("name", ["gemma4", "gptoss", "qwen3", "qwen3_coder"])
def test_a_plain_schema_is_exactly_what_transformers_makes(family, name):
    unit = {"type": "string", "description": "Which.", "enum": ["C", "F"]}
    tools = [tool("heat", ["unit"], unit=unit, rooms={"type": "array", "items": STRING})]
    expected = family(name).hf_tokenizer.apply_chat_template(
        [says("user", "Go.")], tools=tools, add_generation_prompt=True, tokenize=False
    )
    assert rendered(family(name), "Go.", tools=tools) == expected


def test_references_that_multiply_do_not_multiply_the_prompt(family):
    definition = tool("grow", tree={"$ref": "#/$defs/0"})
    definition["function"]["parameters"]["$defs"] = {
        str(level): {
            "type": "object",
            "properties": {k: {"$ref": f"#/$defs/{level + 1}"} for k in "abcdef"},
        }
        for level in range(30)
    }
    assert len(rendered(family("signatures"), "Go.", tools=[definition])) < 100_000


@pytest.mark.parametrize("name", ["qwen3", "gemma4", "smollm2"])
def test_the_order_of_keywords_does_not_matter_but_that_of_properties_does(family, name):
    def backwards(value, is_properties=False):
        if isinstance(value, list):
            return [backwards(item) for item in value]
        if not isinstance(value, dict):
            return value
        keys = value if is_properties else reversed(value)
        return {key: backwards(value[key], key == "properties") for key in keys}

    text = rendered(family(name), "Go.", tools=[survey.RICH])
    assert rendered(family(name), "Go.", tools=[backwards(survey.RICH)]) == text
    assert name == "gemma4" or text.index("zRoom") < text.index("zNote") < text.index("zFloor")
