"""Each dialect's image parts: inline data reaches the model, and nothing else is touched."""

import base64
import socket

import pytest

import mlxrt
from tests.server import wire
from tests.server.clients import ollama_client
from tests.vision import seeing

QUESTION = "what is this"


def with_image(path, data, **settings):
    """A request with one image. `data` is base64, or something that must be refused."""
    settings["model"] = "seer"
    url = data if data.startswith(("http:", "file:", "/")) else f"data:image/png;base64,{data}"
    if path == wire.OLLAMA_GENERATE:
        return wire.body(path, QUESTION, **settings) | {"images": [data]}
    if path == wire.OLLAMA_CHAT:
        message = {"role": "user", "content": QUESTION, "images": [data]}
        return wire.body(path, **settings) | {"messages": [message]}
    source = {"type": "url", "url": url} if url == data else {"type": "base64", "data": data}
    image, text = {
        wire.CHAT: ({"type": "image_url", "image_url": {"url": url}}, "text"),
        wire.RESPONSES: ({"type": "input_image", "image_url": url}, "input_text"),
        wire.MESSAGES: ({"type": "image", "source": source}, "text"),
    }[path]
    return wire.body(path, [image, {"type": text, "text": QUESTION}], **settings)


def inline(content):
    return base64.b64encode(content).decode()


def test_every_dialect_gives_the_librarys_reply_to_each_picture(several, seer):
    pictures = [seeing.picture(seed) for seed in (1, 2)]
    with mlxrt.load(seer) as model:
        expected = [
            model.generate([seeing.asking(picture, QUESTION)], max_tokens=8, temperature=0).text
            for picture in pictures
        ]
    assert expected[0] != expected[1]
    for path in wire.CHAT_PATHS:
        bodies = [with_image(path, inline(picture)) for picture in pictures]
        assert [wire.text_of(several.http.post(path, json=body)) for body in bodies] == expected
    client, options = ollama_client(several), {"temperature": 0, "num_predict": 8}
    assert (
        client.generate("seer", QUESTION, images=pictures[:1], options=options).response
        == expected[0]
    )
    assert "vision" in client.show("seer").capabilities


def test_low_detail_is_one_tile(several):
    request = with_image(wire.CHAT, inline(seeing.picture(1)))
    tiled = several.http.post(wire.CHAT, json=request).json()["usage"]["prompt_tokens"]
    request["messages"][0]["content"][0]["image_url"]["detail"] = "low"
    assert several.http.post(wire.CHAT, json=request).json()["usage"]["prompt_tokens"] < tiled


def test_a_screenshot_in_a_tool_result_is_seen(several):
    def answer(seed):
        image = {
            "type": "image",
            "source": {"type": "base64", "data": inline(seeing.picture(seed))},
        }
        result = {"type": "tool_result", "tool_use_id": "t1", "content": [image]}
        return wire.ask(several, wire.MESSAGES, [result], model="seer")

    assert answer(1) != answer(2)


@pytest.mark.parametrize("path", wire.CHAT_PATHS)
def test_urls_and_paths_are_refused_untouched(several, path, tmp_path):
    file = tmp_path / "picture.png"
    file.write_bytes(seeing.picture(1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for named in (
            f"http://127.0.0.1:{listener.getsockname()[1]}/a.png",
            str(file),
            file.as_uri(),
        ):
            response = several.http.post(path, json=with_image(path, named))
            assert response.status_code == 400
            assert "fetches no URL" in wire.error_of(path, response.json())
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize("path", wire.CHAT_PATHS)
def test_a_damaged_image_and_a_text_model_are_refused(several, server, path):
    picture = seeing.picture(1)
    for target, content in ((several, picture[:60]), (server, picture)):
        response = target.http.post(path, json=with_image(path, inline(content), stream=True))
        assert response.status_code == 400 and "image" in wire.error_of(path, response.json())
