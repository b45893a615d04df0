"""Reading reasoning apart from the answer, and switching it on, off and up."""

import pytest

from mlxrt.errors import InvalidArgument
from mlxrt.text.prompts.reasoning import EFFORTS
from tests.text.support import LIMIT, Read, read, read_every_split, rendered, says


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3", "<think>\nHm.\n\nSo.\n</think>\n\nYes. "),
        ("qwen3_5_think", "Hm.\n\nSo.\n</think>\n\nYes. "),
        ("glm4moe", "\n<think>Hm.\n\nSo.</think>\nYes. "),
        ("gemma4", "<|channel>thought\nHm.\n\nSo.\n<channel|>Yes. "),
        ("mistral_medium_3_5", "[THINK]Hm.\n\nSo.[/THINK]Yes. "),
        (
            "inkling",
            "<|content_thinking|>Hm.\n\nSo.<|end_message|><|message_model|><|content_text|>Yes. ",
        ),
        (
            "muse_spark",
            " to=self<|message|>Hm.\n\nSo.<|eom|><|start|>assistant to=user<|message|>Yes. ",
        ),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm.\n\nSo.<|end|>"
            "<|start|>assistant<|channel|>final<|message|>Yes. ",
        ),
    ],
)
def test_reasoning_is_read_apart_and_stop_strings_leave_it_alone(family, name, text):
    prompt = family(name).prompt("Go.", limit=LIMIT, reasoning=True)
    assert read_every_split(prompt, text) == Read("Yes. ", "Hm.\n\nSo.")
    assert read_every_split(prompt, text, stop=["."]) == Read("Yes", "Hm.\n\nSo.", (), ".")


def test_markers_inside_an_answer_are_text(family):
    text = "  Write <think> and </think>."
    assert read_every_split(family("qwen3").prompt("Go.", limit=LIMIT), text) == Read(text)


def test_a_cut_thought_is_all_reasoning(family):
    prompt = family("qwen3_5_think").prompt("Go.", limit=LIMIT)
    assert read(prompt, "Hm </thi", cut=True) == Read("", "Hm </thi")


def test_every_template_takes_every_setting_and_obeys_it(templates, family):
    for name in [*templates, "deepseek_v32"]:
        codec = family(name)
        texts = {
            setting: rendered(codec, "Go.", reasoning=setting)
            for setting in (None, False, *EFFORTS)
        }
        assert texts[False] == texts["none"], name
        if not codec.can_reason:
            assert len(set(texts.values())) == 1, name
            with pytest.raises(InvalidArgument, match="does not reason"):
                codec.prompt("Go.", limit=LIMIT, reasoning=True)
            continue
        assert texts[False] not in (texts["minimal"], rendered(codec, "Go.", reasoning=True)), name
        assert read(codec.prompt("Go.", limit=LIMIT, reasoning=False), "Yes.") == Read("Yes."), name


@pytest.mark.parametrize(
    ("name", "reasons"),
    [
        *((name, True) for name in ("qwen3", "deepseek_r1_distill_v2", "gptoss", "olmo3_think")),
        *(
            (name, False)
            for name in ("smollm2", "qwen3_instruct_2507_v2", "deepseekv3_v4", "gemma3")
        ),
    ],
)
def test_which_models_reason(family, name, reasons):
    assert family(name).can_reason == reasons


@pytest.mark.parametrize(
    ("name", "asked", "nearest"),
    [
        ("gptoss", "minimal", "low"),
        ("gptoss", "max", "high"),
        ("qwen3_8", "high", "xhigh"),
        ("qwen3_8", "minimal", "low"),
        ("glm5_2", "low", "high"),
        ("glm5_3", "minimal", "low"),
        ("mistral_medium_3_5", "minimal", "high"),
        ("mistral_medium_3_5", True, "high"),
        ("mistral_large_4", "xhigh", "high"),
    ],
)
def test_an_unknown_effort_becomes_the_nearest(family, name, asked, nearest):
    expected = family(name).hf_tokenizer.apply_chat_template(
        [says("user", "Go.")], add_generation_prompt=True, tokenize=False, reasoning_effort=nearest
    )
    assert rendered(family(name), "Go.", reasoning=asked) == expected


def test_a_template_that_always_thinks_is_closed_for_it(family):
    assert rendered(family("qwen3_thinking_2507"), "Go.", reasoning=False).endswith(
        "<think>\n</think>\n\n"
    )


def test_template_variables_work_and_may_not_contradict(family):
    codec, off = family("qwen3_5_think"), {"enable_thinking": False}
    assert read(codec.prompt("Go.", limit=LIMIT, chat_template_kwargs=off), "Yes.") == Read("Yes.")
    with pytest.raises(InvalidArgument, match="enable_thinking"):
        codec.prompt("Go.", limit=LIMIT, chat_template_kwargs=off, reasoning=True)


def test_reasoning_left_in_the_content_is_treated_as_reasoning(family):
    messages = [says("user", "U"), says("assistant", "<think>Hm.</think>\n\nA"), says("user", "V")]
    assert "assistant\nA<|im_end|>" in rendered(family("qwen3"), messages)
