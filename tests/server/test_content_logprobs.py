"""OpenAI's logprobs spell the content: no thought, marker or stop string is among them."""

import pytest

from mlxrt.api.reply import Chunk, TokenLogprob
from mlxrt.server.openai.content_logprobs import ContentLogprobs
from tests.server.clients import openai_client
from tests.server.process import serve
from tests.server.steering import write_thinker

ASK = [{"role": "user", "content": "Hi"}]
EXTRA = {"reasoning_budget": 5, "regex": "é4 b<c>d", "seed": 1}


def test_both_apis_whole_and_streamed(checkpoint, tmp_path):
    def spelt(entries):
        return b"".join(bytes(entry.bytes) for entry in entries).decode()

    with serve("-m", write_thinker(checkpoint(), tmp_path / "thinker")) as server:
        client = openai_client(server)
        ask = {
            "model": "m",
            "messages": ASK,
            "logprobs": True,
            "stop": ["<x", ">d"],
            "extra_body": EXTRA,
        }
        [choice] = client.chat.completions.create(**ask).choices
        assert choice.message.reasoning_content
        assert spelt(choice.logprobs.content) == choice.message.content == "é4 b<c"
        for event in client.chat.completions.create(**ask, stream=True):
            [choice] = event.choices
            assert spelt(choice.logprobs.content if choice.logprobs else ()) == (
                choice.delta.content or ""
            )
        include = ["message.output_text.logprobs"]
        response = client.responses.create(model="m", input="Hi", include=include, extra_body=EXTRA)
        assert spelt(response.output[-1].content[0].logprobs) == response.output_text == "é4 b<c>d"


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([("4", "", "4"), ("</think>", "", ""), ("\n", "", ""), ("4", "4", "")], [3]),
        ([("<think>", "", ""), ("</think>", "", ""), ("t", "t", "")], [2]),
        ([("a", "", ""), ("a", "a", ""), ("c", "ac", "")], [0, 1, 2]),
        ([("x", "", "x"), ("</think> Hi", "Hi", ""), ("!", "!", "")], [1, 2]),
    ],
)
def test_text_that_was_held_back_finds_its_own_tokens(steps, expected):
    content, found = ContentLogprobs(), []
    for token, (piece, text, reasoning) in enumerate(steps):
        entry = TokenLogprob(token, piece, piece.encode(), 0)
        found += content.feed(Chunk(text, reasoning, logprobs=(entry,)))
    assert [entry.token for entry in found] == expected
