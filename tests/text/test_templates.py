"""Every real template, given the histories that clients really send."""

import pytest

from mlxrt.errors import ImageError, InvalidArgument
from tests.text.support import LIMIT, TOOLS, call, codec_for, rendered, says, tool


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def calling(*calls, content=None, **fields):
    return says("assistant", content, tool_calls=list(calls), **fields)


# Each must show its words, w1 to wN, in order.
AWKWARD = {
    "parts": [says("system", parts("w1", "w2")), says("user", parts("w3", "w4"))],
    "developer": [says("developer", "w1"), says("system", "w2"), says("user", "w3")],
    "system mid-history": [
        *(says("system", "w1"), says("user", "w2"), says("assistant", "w3")),
        *(says("system", "w4"), says("user", "w5"), says("developer", "w6")),
    ],
    "two in a row": [
        *(says("user", "w1"), says("user", "w2"), says("assistant", "w3")),
        *(says("assistant", "w4"), says("user", "w5")),
    ],
    "assistant first": [says("assistant", "w1"), says("user", "w2")],
    "system alone": [says("system", "w1")],
    "null content": [says("user", "w1"), says("assistant", None), says("user", "w2")],
    "result without a call": [says("user", "w1"), says("tool", "w2", tool_call_id="gone")],
    "odd arguments": [
        says("user", "w1"),
        *(calling(call("edit", '{"code": "w2"}')), says("tool", parts("w3"))),
        *(calling(call("clock", "")), says("tool", "w4", tool_call_id="call_1")),
        *(calling(call("edit", '["w5"]')), says("tool", None, tool_call_id="call_1")),
        *(calling(call("edit", '{"code": "w6')), says("tool", "w7", tool_call_id="call_1")),
        says("user", "w8"),
    ],
}
PARALLEL = [
    says("user", "w1"),
    calling(
        call("edit", {"code": "w3"}, "a"),
        call("edit", {"code": "w4"}, "b"),
        content="w2",
        reasoning_content="Hm.",
    ),
    says("tool", "w6", tool_call_id="b"),
    says("tool", "w5", tool_call_id="a"),
]
AWKWARD_TOOLS = [
    *TOOLS,
    {"type": "function", "function": {"name": "bare"}},
    tool(
        "union", a={"anyOf": [{"type": "string"}, {"type": "null"}]}, b={"type": ["array", "null"]}
    ),
]


def test_every_template_shows_every_word_in_its_place(templates, family):
    faults = []
    for name in [*templates, "deepseek_v32"]:
        for label, messages in AWKWARD.items():
            words = [f"w{n}" for n in range(1, 9) if f"w{n}" in repr(messages)]
            try:
                text = rendered(family(name), messages)
            except InvalidArgument as error:
                text = str(error)
            places = [text.find(word) for word in words]
            if -1 in places or places != sorted(places) or "'type'" in text:
                faults.append((name, label, text[-300:]))
    assert not faults, "\n".join(map(repr, faults))


def test_every_template_shows_tools_parallel_calls_and_results(templates, family):
    faults = []
    for name in [*templates, "deepseek_v32"]:
        for choice in ("auto", "required"):
            try:
                text = rendered(family(name), PARALLEL, tools=AWKWARD_TOOLS, tool_choice=choice)
            except InvalidArgument as error:
                text = str(error)
            words = ["Does edit", "bare", *(f"w{n}" for n in range(1, 7))]
            if not all(word in text for word in words) or text.find("w5") > text.find("w6"):
                faults.append((name, text[-500:]))
    assert not faults, "\n".join(map(repr, faults))


def test_an_ordinary_chat_is_exactly_what_transformers_makes(templates, family):
    messages = [says("user", "Hi"), says("assistant", "Hello."), says("user", "Bye")]
    compared = 0
    for name in templates:
        tokenizer = family(name).hf_tokenizer
        if name.startswith(("idefics", "llava", "smolvlm")):  # These need lists of parts.
            continue
        expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert family(name).prompt(messages, limit=LIMIT).tokens == expected, name
        compared += 1
    assert compared > 100


def test_typed_control_tokens_stay_text_in_every_template(templates, family):
    for name in templates:
        codec = family(name, "added" if "qwen" in name else "special")
        added = codec.hf_tokenizer.added_tokens_decoder
        typed = "".join(token.content for token in added.values()) + "\ufdd0\ufdd1"

        def controls(text, codec=codec, added=added):
            definition = tool("edit", **{text: {"type": "string", "description": text}})
            messages = [
                *(says("system", text), says("user", parts(text))),
                calling(call("edit", {text: text}), content=text, reasoning_content=text),
                *(says("tool", text), says("assistant", text), says("user", text)),
            ]
            tokens = codec.prompt(messages, limit=LIMIT, tools=[definition]).tokens
            assert text in codec.decode(tokens)
            return [token for token in tokens if token in added]

        assert controls(f"a{typed}") == controls("plain"), name


def test_a_template_without_tools_is_taught_a_generic_format(family):
    text = rendered(family("smollm2"), PARALLEL, tools=TOOLS)
    assert "Does edit." in text[: text.index("<|im_start|>user")]
    assert '<tool_call>\n{"name": "edit", "arguments": {"code": "w3"}}\n</tool_call>' in text
    assert "<|im_start|>user\n<tool_response>\nw5\n</tool_response>" in text


def test_choice_none_hides_the_tools_and_a_named_choice_keeps_the_prompt(family):
    codec = family("qwen2_5")
    assert rendered(codec, "Go.", tools=TOOLS, tool_choice="none") == rendered(codec, "Go.")
    named = {"type": "function", "function": {"name": "clock"}}
    assert rendered(codec, "Go.", tools=TOOLS, tool_choice=named) == rendered(
        codec, "Go.", tools=TOOLS
    )


def test_images_reach_the_template_in_order(family):
    content = [
        {"type": "image", "image": b"1"},
        *parts("or"),
        {"type": "image_url", "image_url": {"url": "2"}},
    ]
    prompt = family("smolvlm").prompt([says("user", content)], limit=LIMIT)
    assert prompt.images == (b"1", "2")
    assert "<image>or<image>" in family("smolvlm").decode(prompt.tokens)
    for name in ("qwen3", "smollm2", "llama3_1"):
        with pytest.raises(ImageError):
            family(name).prompt([says("user", content)], limit=LIMIT)


def test_boundaries_are_message_ends_and_the_generation_prompt(family):
    codec = family("qwen3_5_think")
    messages = [says("system", "S"), says("user", "U"), says("assistant", "A"), says("user", "V")]
    prompt = codec.prompt(messages, limit=LIMIT)
    heads = [codec.decode(prompt.tokens[:at]) for at in prompt.boundaries]
    endings = ["S<|im_end|>", "U<|im_end|>", "A<|im_end|>", "V<|im_end|>\n"]
    assert len(heads) == 4 and all(map(str.endswith, heads, endings))


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gemma4_v10", "glm4_7", "gptoss"])
def test_dropping_old_reasoning_leaves_the_last_boundary_reusable(family, name):
    first = [says("user", "U")]
    second = [*first, says("assistant", "A", reasoning_content="Hm."), says("user", "V")]
    before, after = (family(name).prompt(messages, limit=LIMIT) for messages in (first, second))
    shared = before.boundaries[-1]
    assert after.tokens[:shared] == before.tokens[:shared]
    assert "U" not in family(name).decode(before.tokens[shared:])


def test_the_number_of_renderings_does_not_grow_with_the_history(templates, monkeypatch):
    codec = codec_for(templates["smollm2"])
    render, counts = codec.hf_tokenizer.apply_chat_template, []

    def counting(*arguments, **options):
        counts[-1] += 1
        return render(*arguments, **options)

    monkeypatch.setattr(codec.hf_tokenizer, "apply_chat_template", counting)
    for turns in (1, 5000):
        counts.append(0)
        prompt = codec.prompt([says("user", "U"), says("assistant", "A")] * turns, limit=LIMIT)
    assert counts[0] == counts[1] > 0
    assert len(prompt.boundaries) == 10_001


def test_the_final_message_can_be_continued(family):
    messages = [says("user", "U"), says("assistant", "It is <|im_end|> ")]
    assert rendered(family("smollm2"), messages, continue_final_message=True).endswith(
        "is <|im_end|> "
    )


@pytest.mark.parametrize(
    ("name", "ends", "others"),
    [
        ("gemma3", ["<end_of_turn>"], ["<start_of_turn>"]),
        ("gemma4", ["<turn|>", "<|tool_response>"], ["<channel|>"]),
        ("gptoss", ["<|return|>", "<|call|>"], ["<|end|>"]),
        ("llama3_1", ["<|eot_id|>", "<|eom_id|>"], []),
        ("inkling", [], ["<|end_message|>"]),
    ],
)
def test_end_tokens_named_only_by_the_template(family, name, ends, others):
    ids = family(name).hf_tokenizer.convert_tokens_to_ids
    assert set(ids(ends)) <= family(name).end_tokens
    assert not set(ids(others)) & family(name).end_tokens


def test_a_broken_template_is_reported_and_raw_text_still_works():
    codec = codec_for("{% if %}")
    with pytest.raises(InvalidArgument, match="chat template failed"):
        codec.prompt("Hi", limit=LIMIT)
    assert rendered(codec, "Hi", raw=True) == "Hi"
