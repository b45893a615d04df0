"""The routes behind `mlxrt chat`, through the backend that calls them."""

from dataclasses import fields, replace
from unittest import mock

import pytest
from PIL import Image

import mlxrt
from mlxrt.api.keywords import Keywords
from mlxrt.api.options import Options
from mlxrt.client import server_backend
from mlxrt.client.running import Server
from mlxrt.client.server_backend import ServerBackend
from mlxrt.server.dialects import native
from mlxrt.server.dialects.native import RequestOptions
from mlxrt.server.openai.chat_completions import ChatRequest
from tests.polling import until

HELLO = [{"role": "user", "content": "Hello"}]


def connect(server, name):
    [name] = [model["name"] for model in server.models() if model["name"].endswith(name)]
    return ServerBackend(Server(server.url, server.api_key, {name: name}), name)


def test_every_option_that_is_plain_data_has_a_field():
    names = {field.alias or name for name, field in RequestOptions.model_fields.items()}
    assert Keywords.__annotations__.keys() - names == {"sampling", "sampler"}
    assert {field.name for field in fields(Options)} - names == {"sampling"}


def test_replies_are_those_of_a_local_model(server, checkpoint):
    backend = connect(server, "tiny-llama")
    options = {"seed": 3, "max_tokens": 6, "logprobs": 2, "logit_bias": {5: -100}}
    with mlxrt.load(checkpoint()) as model:
        assert mlxrt.Sampling().completed(backend.defaults) == model.defaults
        assert backend.context_length == model.context_length
        streams = backend.submit([HELLO, [4, 5, 6]], Options.of(options), n=2)
        wanted = [s for p in (HELLO, [4, 5, 6]) for s in model.stream_choices(p, 2, **options)]
        for ours, theirs in zip(streams, wanted, strict=True):
            got, expected = ours.result(), theirs.result()
            assert (got.text, got.tokens) == (expected.text, expected.tokens)
            assert [each.bytes for each in got.logprobs] == [e.bytes for e in expected.logprobs]
        assert len(backend.tokenize(HELLO, Options.of({}))) == model.count_tokens(HELLO)
    assert backend.detokenize(backend.encode("Hello")) == "Hello"


def test_closing_a_stream_cancels_it_and_keeps_what_came(server):
    backend = connect(server, "tiny-llama")
    before = backend.stats().completion_tokens
    [stream] = backend.submit([HELLO], Options.of({"ignore_eos": True}))
    text = "".join(next(stream).text for _ in range(5))
    stream.close()
    reply = stream.result()
    assert reply.finish_reason == "cancelled" and reply.text.startswith(text)
    until(lambda: backend.stats().running == 0)
    assert backend.stats().completion_tokens - before < 4000


def test_an_image_goes_as_its_content_and_never_as_a_path(several, tmp_path):
    Image.new("RGB", (16, 16), "red").save(path := tmp_path / "red.png")
    backend, plain = connect(several, "seer"), Options.of({"max_tokens": 1})
    parts = [{"type": "image", "image": str(path)}, {"type": "text", "text": "Hello"}]
    message = [{"role": "user", "content": parts}]
    [inline] = backend.submit([message], plain)
    [apart] = backend.submit([HELLO], replace(plain, images=(path,)))
    assert inline.prompt_tokens == apart.prompt_tokens > len(backend.tokenize(HELLO, plain))

    by_url = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": str(path)}}]}]
    for prompt, options in ((message, {}), (by_url, {}), ("Hi", {"images": [str(path)]})):
        body = {"model": "seer", "prompt": prompt, "options": options}
        for route in ("submit", "tokenize"):
            answer = several.http.post(f"/cli/v1/{route}", json=body)
            assert answer.status_code == 400 and "opens no path" in answer.text


@pytest.mark.parametrize(
    ("change", "status"),
    [
        ({"model": "unknown"}, 404),
        ({"options": {"cache_dir": "folder"}}, 400),
        ({"turn": {}}, 400),
        ({"prompt": HELLO, "turn": {"dropped_turns": 9}}, 400),
        ({"prompt": HELLO, "turn": {}}, 200),
    ],
)
def test_odd_requests(server, change, status):
    body = {"model": "tiny-llama", "prompt": "Hi", "options": {"max_tokens": 1}} | change
    assert server.http.post("/cli/v1/submit", json=body).status_code == status


@pytest.mark.parametrize("watched", [False, True])
def test_the_engine_is_told_whether_anybody_watches_a_reply(server, monkeypatch, watched):
    def streaming_of(job):
        backend = mock.MagicMock()
        backend.submit.return_value = [mock.Mock(prompt_tokens=1)]
        job.submit(backend, {}, ())
        return backend.submit.call_args.args[3]

    body = {"model": "m", "messages": HELLO, "stream": watched}
    assert streaming_of(ChatRequest.model_validate(body).job()) is watched

    backend, sent = connect(server, "tiny-llama"), mock.Mock(side_effect=server_backend.Response)
    monkeypatch.setattr(server_backend, "Response", sent)
    backend.submit([HELLO], Options.of({"max_tokens": 1}), streaming=watched)[0].result()
    body = native.SubmitRequest.model_validate(sent.call_args.args[2])
    assert streaming_of(native._Writer(body).job) is watched
