"""What clients send because other servers accept it."""

import base64
import json
import re
from pathlib import Path

import jsonschema
import mlx.core as mx
import ollama
import openai
import pydantic
import pytest
from mlx_lm.sample_utils import make_repetition_penalty

from tests.polling import until
from tests.server import steering, wire
from tests.server.clients import anthropic_client, ollama_client, openai_client
from tests.server.process import serve
from tests.server.steering import FEED, PET, token, words
from tests.server.test_openai import ASK
from tests.vision import seeing

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK, of Completions
PLACEHOLDER = "[An attachment was left out here, because it cannot be read.]"
ENDLESS = {"logit_bias": {str(token("a")): 60}}
PNG, PDF = (base64.b64encode(data).decode() for data in (seeing.picture(1), b"%PDF-1.7"))
LATER = [{"role": "assistant", "content": "no"}, {"role": "user", "content": "why"}]


def chat(server, messages=ASK, model="any", **extra):
    settings = {"temperature": 0, "max_tokens": 8} | extra
    create = openai_client(server).chat.completions.create
    return create(model=model, messages=messages, extra_body=settings)


def said(*arguments, **extra):
    return chat(*arguments, **extra).choices[0].message.content


@pytest.mark.parametrize("window", [1, 5])
def test_a_penaltys_window_is_mlx_lms(server, stock, window):
    ids, penalty = steering.tokenizer().encode(words(9, 1)).ids, make_repetition_penalty(50, window)
    expected = list(ids)
    for _ in range(24):
        logits = stock.model(mx.array([expected]))[:, -1]
        expected.append(penalty(mx.array(expected), logits).argmax().item())
    text = steering.tokenizer().decode(expected[len(ids) :])
    settings = {"temperature": 0, "repeat_penalty": 50, "repeat_last_n": window}
    reply = openai_client(server).completions.create(
        model="m", prompt=ids, max_tokens=24, extra_body=settings
    )
    assert reply.choices[0].text == text
    options = settings | {"num_predict": 24}
    assert (
        ollama_client(server).generate("m", words(9, 1), raw=True, options=options).response == text
    )


def test_other_servers_spellings(server):
    def repeats(**settings):
        return said(server, logit_bias={token("Q"): 60}, **settings).count("Q")

    assert repeats(repeat_penalty=99) == repeats(repetition_penalty=99) < 4
    assert repeats(repeat_penalty=99, repeat_last_n=-1) == repeats(repeat_penalty=99)
    assert repeats(repeat_penalty=99, repeat_last_n=1) >= 4
    assert repeats(repeat_penalty=99, repeat_last_n=0) == 8
    assert chat(server, max_tokens=None, n_predict=3).usage.completion_tokens == 3
    # Nothing to switch on is no reason to refuse.
    assert said(server, enable_thinking=True) == said(server, reasoning={"effort": "high"})


@pytest.mark.parametrize(
    ("settings", "thought"),
    [
        ({"enable_thinking": False, "reasoning_effort": "medium"}, 0),
        ({"reasoning": {"enabled": False}}, 0),
        ({"reasoning": {"effort": "none"}}, 0),
        ({"thinking": {"type": "disabled"}}, 0),
        ({"enable_thinking": True}, 30),
        ({"reasoning": {"effort": "high"}, "reasoning_budget": -1}, 30),
        ({"reasoning": {"max_tokens": 5}}, 5),
        ({"thinking": {"type": "enabled", "budget_tokens": 6}}, 6),
        ({"thinking_token_budget": 7}, 7),
    ],
)
def test_ways_to_switch_and_limit_reasoning(several, settings, thought):
    message = chat(several, max_tokens=30, **ENDLESS, **settings).choices[0].message
    assert getattr(message, "reasoning_content", "") == "a" * thought
    client, extra = openai_client(several), settings | ENDLESS
    reply = client.responses.create(model="m", input=ASK, max_output_tokens=30, extra_body=extra)
    assert reply.usage.output_tokens_details.reasoning_tokens == thought


def test_anthropics_budget_is_a_cap(several):
    reply = anthropic_client(several).messages.create(
        model="m",
        messages=ASK,
        max_tokens=80,
        thinking={"type": "enabled", "budget_tokens": 20},
        output_config={"format": {"type": "json_schema", "schema": PET}},
        extra_body=ENDLESS,
    )
    assert (reply.content[0].thinking, reply.stop_reason) == ("a" * 20, "end_turn")
    jsonschema.validate(json.loads(reply.content[1].text), PET)


def test_minus_one_is_no_limit_and_a_fresh_seed(several, server):
    text = "ABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789bcdefghij"  # more than the server's default
    settings = {"regex": text}
    assert said(several, max_tokens=-1, enable_thinking=False, **settings) == text
    create = openai_client(server).completions.create
    assert create(model="m", prompt="a", max_tokens=-1, extra_body=settings).choices[0].text == text
    for seed, distinct in ((-1, 2), (7, 1)):
        assert (
            len({said(server, seed=seed, temperature=3, max_tokens=16) for _ in "ab"}) == distinct
        )


class Loose(pydantic.BaseModel, extra="forbid"):
    tags: set[bool] = pydantic.Field(max_length=1)
    path: Path = pydantic.Field(json_schema_extra={"maxLength": 3})
    code: str = pydantic.Field(max_length=3, json_schema_extra={"pattern": "^(?!x).*$"})
    either: bool = pydantic.Field(json_schema_extra={"oneOf": [{"const": True}, {}]})
    counts: dict[pydantic.constr(max_length=2), bool] = pydantic.Field(max_length=0)


def test_a_schema_that_is_not_strict_is_enforced_as_far_as_it_can_be(server):
    schema, client = Loose.model_json_schema(), openai_client(server)

    def with_format(strict):
        named = {"name": "loose", "schema": schema, "strict": strict}
        form = {"type": "json_schema", "json_schema": named}
        return said(server, response_format=form, max_tokens=200)

    def with_tool(strict):
        function = {"name": "save", "parameters": schema, "strict": strict}
        tools = [{"type": "function", "function": function}]
        reply = chat(
            server, tools=tools, tool_choice="required", max_tokens=200, **steering.END_SOON
        )
        return reply.choices[0].message.tool_calls[0].function.arguments

    def in_responses(strict):
        text = {"format": {"type": "json_schema", "name": "a", "schema": schema, "strict": strict}}
        return client.responses.create(model="m", input="hi", text=text, temperature=0).output_text

    for ask in (with_format, with_tool, in_responses):
        Loose.model_validate_json(ask(False))
        with pytest.raises(openai.BadRequestError, match="cannot be enforced"):
            ask(True)
    reply = ollama_client(server).chat("m", ASK, format=schema, options={"temperature": 0})
    Loose.model_validate_json(reply.message.content)
    note = " unenforced=format,oneOf,pattern,propertyNames,uniqueItems\n"
    assert until(lambda: server.log.count(note) == 4)


def test_what_cannot_be_read_in_an_earlier_turn_becomes_a_placeholder(server, several, stock):
    expected = stock([{"role": "user", "content": PLACEHOLDER}, *LATER], 8)

    def earlier(part):
        return [{"role": "user", "content": [part]}, *LATER]

    for part in (
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}"}},
        {"type": "image_url", "image_url": {"url": "http://127.0.0.1:1/a.png"}},
        {"type": "file", "file": {"file_data": f"data:application/pdf;base64,{PDF}"}},
        {"type": "input_audio", "input_audio": {"data": PDF, "format": "wav"}},
    ):
        assert said(server, earlier(part)) == expected
    for part in ({"type": "input_file", "file_data": PDF}, {"type": "input_image", "file_id": "f"}):
        reply = openai_client(server).responses.with_raw_response.create(
            model="m", input=earlier(part), temperature=0, max_output_tokens=8
        )
        assert (reply.parse().output_text, reply.headers["mlxrt-ignored"]) == (
            expected,
            "attachments",
        )
    for image in (PNG, "not base64"):
        messages = [{"role": "user", "content": "", "images": [image]}, *LATER]
        request = wire.body(wire.OLLAMA_CHAT) | {"messages": messages}
        text = wire.text_of(server.http.post(wire.OLLAMA_CHAT, json=request))
        assert text == stock([{"role": "user", "content": PLACEHOLDER + "\n"}, *LATER], 8)

    def seen(second):
        urls = [f"data:image/png;base64,{data}" for data in (PNG, second)]
        parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
        parts[1] = parts[1] if second else {"type": "text", "text": PLACEHOLDER}
        reply = chat(several, [{"role": "user", "content": parts}, *LATER], "seer")
        return reply.usage.prompt_tokens, reply.choices[0].message.content

    assert seen(PNG[:80]) == seen(None) != seen(PNG)  # only the damaged one goes


@pytest.mark.parametrize(("kind", "data"), [("image", PNG), ("document", PDF)], ids=["png", "pdf"])
def test_what_cannot_be_read_in_a_tool_result_becomes_a_placeholder(server, kind, data):
    client, use = (
        anthropic_client(server),
        {"type": "tool_use", "id": "t", "name": "f", "input": {}},
    )

    def answer(block):
        result = {"type": "tool_result", "tool_use_id": "t", "content": [block]}
        turns = [
            {"role": "assistant", "content": [use]},
            {"role": "user", "content": [result, block]},
        ]
        request = {"model": "m", "messages": ASK + turns}
        reply = client.messages.create(**request, max_tokens=8, extra_body={"temperature": 0})
        return reply.content[0].text, client.messages.count_tokens(**request).input_tokens

    block = {"type": kind, "source": {"type": "base64", "data": data}}
    assert answer(block) == answer({"type": "text", "text": PLACEHOLDER})


@pytest.mark.parametrize("path", [wire.CHAT, wire.RESPONSES, wire.MESSAGES, wire.OLLAMA_CHAT])
def test_half_an_emoji_in_the_history_is_a_replacement_character(server, path):
    def answer(text):  # Python's SDKs cannot send it, but JavaScript's do
        history = [{"role": "system", "content": text}, {"role": "user", "content": text}, *LATER]
        if path == wire.CHAT:
            call = {"id": "t", "function": {"name": "f", "arguments": json.dumps({"a": text})}}
            history += [
                {"role": "assistant", "tool_calls": [call]},
                {"role": "tool", "content": text},
            ]
        request = wire.body(path) | {"input" if path == wire.RESPONSES else "messages": history}
        return wire.text_of(server.http.post(path, content=json.dumps(request)))

    assert answer("🙂 \ud83d") == answer("🙂 \ufffd") != answer("🙂 ")


def test_an_assistants_thinking_part_is_its_reasoning(several):
    def answer(**assistant):
        reply = chat(several, [*ASK, {"role": "assistant", **assistant}, LATER[1]])
        return reply.usage.prompt_tokens, reply.choices[0].message.reasoning_content

    expected, text = (
        answer(content="no", reasoning_content="one two"),
        {"type": "text", "text": "no"},
    )
    assert expected != answer(content="no")
    for thought in (
        {"type": "thinking", "thinking": "one two", "signature": "s"},
        {"type": "thinking", "thinking": [{"type": "text", "text": "one two"}]},
        {"type": "reasoning", "text": "one two"},
    ):
        assert (
            answer(content=[thought, {"type": "redacted_thinking", "data": "x"}, text]) == expected
        )


def test_reordered_schema_keywords_hit_the_prefix_cache(server):
    def usage(parameters):
        function = FEED | {"name": "reordered", "parameters": parameters}
        return chat(server, tools=[{"type": "function", "function": function}]).usage

    assert usage(PET).prompt_tokens_details.cached_tokens < 60
    again = usage(dict(reversed(PET.items())))
    assert again.prompt_tokens_details.cached_tokens == again.prompt_tokens - 1


def test_speculation_is_a_requests_choice(server):
    def proposed(name):
        before = server.stats()["proposed"]
        said(server, regex="one two three four", speculation=name)
        return server.stats()["proposed"] - before

    assert proposed("off") == 0 < proposed("grammar")


def test_routes_without_v1_and_head(server):
    for base in (server.url, f"{server.url}/v1/v1"):
        client = openai.OpenAI(base_url=base, api_key=server.api_key, max_retries=0)
        reply = client.chat.completions.create(model="m", messages=ASK, max_tokens=8, temperature=0)
        assert reply.choices[0].message.content == said(server)
        assert client.models.retrieve("m").id == client.models.list().data[0].id
    assert server.http.get("/models", headers={"authorization": ""}).status_code == 401
    for path in ("/", "/models", "/v1/models", "/api/tags", "/api/version", "/health", "/stats"):
        response = server.http.head(path)
        assert (response.status_code, response.content) == (200, b"")
        assert int(response.headers["content-length"]) > 0
    assert until(lambda: "HEAD /api/tags 200" in server.log)


@pytest.mark.parametrize("path", wire.PATHS)
def test_progress_comes_to_streams_that_ask(server, path):
    def answer(**settings):
        request = wire.body(path, f"{path} {words(30, 1)}", stream=True, **settings)
        response = server.http.post(path, json=request)
        reports = [each.get("prompt_progress") for each in wire.events_of(response)]
        return [*filter(None, reports)], wire.text_of(response)

    reports, text = answer(return_progress=True)
    assert answer() == ([], text)
    assert reports[0]["cache"] == reports[0]["processed"] < reports[-1]["processed"]
    assert reports[-1].keys() == {"total", "cache", "processed", "time_ms"}
    assert reports[-1]["processed"] == reports[-1]["total"] > 30


@pytest.fixture(scope="module")
def linked(checkpoint, tmp_path_factory):
    """A model whose name is not its path, with a short context, and a flag to show schemas."""
    folder = tmp_path_factory.mktemp("linked")
    (folder / "tiny").symlink_to(checkpoint())
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        with serve("-m", "./tiny", "--max-context", 512, "--show-schema") as running:
            patch.undo()
            yield running


def test_a_schema_is_shown_if_the_request_or_the_server_says_so(server, linked):
    form = {"type": "json_schema", "json_schema": {"name": "pet", "schema": PET}}
    shown = f"Answer with JSON that matches this schema:\n{json.dumps(PET)}"

    def seen(target, system, **extra):
        messages = [{"role": "system", "content": system}] * bool(system) + ASK
        reply = chat(target, messages, response_format=form, max_tokens=40, **extra)
        return reply.usage.prompt_tokens, reply.choices[0].message.content

    assert seen(server, "", show_schema=True) == seen(linked, "") == seen(server, shown)
    assert seen(linked, "be brief") == seen(server, f"be brief\n\n{shown}")
    assert seen(linked, "", show_schema=False) == seen(server, "") != seen(linked, "")
    assert wire.ask(linked, wire.COMPLETIONS, response_format=form).startswith("{")


def test_a_refusal_names_the_served_model_and_its_reason_is_logged(linked, checkpoint):
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}"}}
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(linked, [{"role": "user", "content": [image]}])
    assert refusal.value.body["message"].startswith("./tiny is a text model")
    with pytest.raises(openai.BadRequestError):
        chat(linked, logit_bias={"a\nb": 1})
    for reason in (r"\./tiny is a text model", r"logit_bias\.a\\nb: "):
        assert until(lambda: re.search(f" 400 .*reason=.{reason}", linked.log))  # noqa: B023


def test_an_ollama_chat_over_the_context_loses_its_oldest_turns(linked, stock):
    client, options = ollama_client(linked), {"temperature": 0, "num_predict": 6}
    system = [{"role": "system", "content": "be brief"}]
    turns = [
        {"role": role, "content": words(2, f"{role}{n}")}
        for n in range(60)
        for role in ("user", "assistant")
    ]
    drops = []
    for length in range(101, 117, 2):
        reply = client.chat("m", system + turns[:length], options=options)
        notes = until(lambda: re.findall(r"dropped_turns=(\d+)", linked.log)[len(drops) :])
        drops.append(int(notes[0]))
        assert 256 < reply.prompt_eval_count <= 506
    assert reply.message.content == stock(system + turns[2 * drops[-1] : length], 6)
    assert len(set(drops)) <= 5  # a cut lasts, and so does its cached prefix
    request = wire.body(wire.OLLAMA_CHAT) | {"messages": turns[:101], "truncate": False}
    assert "prompt is too long" in linked.http.post(wire.OLLAMA_CHAT, json=request).text
    with pytest.raises(ollama.ResponseError, match="too long"):
        client.chat("m", [*turns[:2], {"role": "user", "content": words(600, 1)}])


def test_ollamas_context_carries_a_conversation_on(linked, stock):
    client, options = ollama_client(linked), {"temperature": 0, "num_predict": 6}
    first = client.generate("m", "hello", options=options)
    turn = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n".format
    decode = steering.tokenizer().decode
    assert decode(first.context, skip_special_tokens=False) == turn("hello") + first.response
    *_, last = client.generate("m", "why", context=first.context, options=options, stream=True)
    whole = first.context + steering.tokenizer().encode(turn("why")).ids
    request = wire.body(wire.COMPLETIONS, whole, 6)
    assert last.context[:-6] == whole
    assert decode(last.context[-6:]) == wire.text_of(
        linked.http.post(wire.COMPLETIONS, json=request)
    )
    long = client.generate("m", "why", context=first.context * 40, options=options)
    assert len(long.context) == 256 + 6 and long.context[:-6][-len(whole) :] == whole
    request = {"model": "m", "prompt": "why", "context": first.context * 40, "truncate": False}
    refused = linked.http.post("/api/generate", json=request)
    assert refused.status_code == 400 and "prompt is too long" in refused.text


def test_ollamas_context_is_the_prompt_under_a_models_own_settings(checkpoint, tmp_path):
    thinker = steering.write_thinker(checkpoint(), tmp_path / "thinker")
    with serve("-m", thinker, settings="[models.thinker]\nreasoning = false") as running:
        reply = ollama_client(running).generate("m", "hello", options={"num_predict": 1})
    prompt = steering.tokenizer().decode(reply.context[: reply.prompt_eval_count])
    assert prompt.endswith("assistant\n<think></think>")


def test_filling_in_the_middle(several, server):
    def raw(prompt):
        return wire.ask(several, wire.COMPLETIONS, prompt)

    gap = "<|fim_prefix|>one two<|fim_suffix|> four<|fim_middle|>"
    expected = raw(gap)
    create = openai_client(several).completions.create
    assert (
        create(model="m", prompt="one two", suffix=" four", max_tokens=8).choices[0].text
        == expected
    )
    reply = ollama_client(several).generate("m", "one two", " four", options={"num_predict": 8})
    assert reply.response == expected != raw("one two")

    def infill(target=several, **extra):
        request = {"input_prefix": "one", "prompt": " two", "input_suffix": " four", "n_predict": 8}
        return target.http.post("/infill", json=request | extra)

    whole, events = infill().json(), wire.events_of(infill(stream=True))
    assert whole["content"] == "".join(event["content"] for event in events) == expected
    assert (whole["stop_type"], whole["tokens_predicted"], events[-1]["stop"]) == ("limit", 8, True)
    # As an editor's plug-in asks.
    files, fields = [{"filename": "a.py", "text": "red\n"}], ["content", "timings/predicted_n"]
    reply = infill(input_extra=files, response_fields=fields, n_indent=4, cache_prompt=True)
    content = raw(f"<|file_sep|>a.py\nred\n<|file_sep|>file\n{gap}")
    assert reply.json() == {"content": content, "timings/predicted_n": 8}
    assert reply.headers["mlxrt-ignored"] == "n_indent"
    separator = several.http.post("/tokenize", json={"prompt": "<|file_sep|>"}).json()["tokens"][0]
    ended = infill(logit_bias={separator: 100}).json()
    assert (ended["content"], ended["stop_type"]) == ("", "eos")
    assert "no fill-in-the-middle tokens" in infill(server).json()["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_headers_tell_of_dropped_turns_and_unenforced_keywords(linked, stream):
    turns = [{"role": role, "content": words(30, role)} for role in ("user", "assistant")] * 12
    schema = {"type": "array", "items": {"type": "null"}, "uniqueItems": True}
    body = {"messages": turns[:-1], "format": schema, "options": {"num_predict": 2}}
    headers = linked.http.post("/api/chat", json=body | {"model": "m", "stream": stream}).headers
    assert 0 < int(headers["mlxrt-dropped-turns"]) < 12
    assert headers["mlxrt-unenforced"] == "uniqueItems"
