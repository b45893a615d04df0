"""An image through each HTTP dialect, with its official client."""

import base64

import openai
import pytest

import mlxrt
from tests.server.clients import anthropic_client, ollama_client, openai_client
from tests.server.process import serve
from tests.vision.seeing import picture

QUESTION = "what is this?"
DATA = base64.b64encode(picture(0)).decode()
URL = f"data:image/png;base64,{DATA}"


@pytest.fixture(scope="module")
def server(sighted):
    with serve("--model", sighted("idefics3"), "--temp", 0, "--max-tokens", 8) as running:
        yield running
        assert "Traceback" not in running.log


@pytest.fixture(scope="module")
def expected(sighted):
    """The replies with splitting and without."""
    with mlxrt.load(sighted("idefics3")) as model:
        options = {"images": [picture(0)], "temperature": 0, "max_tokens": 8}
        texts = [model.generate(QUESTION, image_splitting=s, **options).text for s in (True, False)]
    assert texts[0] != texts[1]
    return texts


def chat(server, **image):
    content = [{"type": "image_url", "image_url": image}, {"type": "text", "text": QUESTION}]
    reply = openai_client(server).chat.completions.create(
        model="idefics3", messages=[{"role": "user", "content": content}]
    )
    return reply.choices[0].message.content


def test_openai_chat(server, expected):
    assert [chat(server, url=URL), chat(server, url=URL, detail="low")] == expected


def test_openai_responses(server, expected):
    content = [{"type": "input_image", "image_url": URL}, {"type": "input_text", "text": QUESTION}]
    reply = openai_client(server).responses.create(
        model="idefics3", input=[{"role": "user", "content": content}]
    )
    assert reply.output_text == expected[0]


def test_anthropic(server, expected):
    source = {"type": "base64", "media_type": "image/png", "data": DATA}
    content = [{"type": "image", "source": source}, {"type": "text", "text": QUESTION}]
    reply = anthropic_client(server).messages.create(
        model="idefics3", max_tokens=8, messages=[{"role": "user", "content": content}]
    )
    assert reply.content[0].text == expected[0]


def test_ollama(server, expected):
    message = {"role": "user", "content": QUESTION, "images": [picture(0)]}
    assert ollama_client(server).chat("idefics3", [message]).message.content == expected[0]


def test_the_server_takes_only_sound_inline_data(server, tmp_path):
    (path := tmp_path / "picture.png").write_bytes(picture(0))
    for url in (str(path), path.as_uri(), f"{server.url}/picture.png"):
        with pytest.raises(openai.BadRequestError):
            chat(server, url=url)
    assert "picture.png" not in server.log
    with pytest.raises(openai.BadRequestError, match="damaged"):
        chat(server, url=f"data:image/png;base64,{DATA[:100]}")
