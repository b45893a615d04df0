"""What llama-server's clients send and read."""

import json
import shutil

import jsonschema
import pytest
from tokenizers import Tokenizer, processors

from tests import tiny
from tests.server import steering, wire
from tests.server.process import serve

# Some send every setting, at the value at which it does nothing.
IDLE = {"grammar": "", "n_probs": 0, "mirostat": 0, "n_cmpl": 1, "cache_prompt": True, "seed": -1}


def complete(server, **request):
    request = {"prompt": "one two", "n_predict": 8, "temperature": 0} | request
    return server.http.post("/completion", json=request)


def test_a_completion_is_stock_mlx_lms(server, stock):
    tokens = steering.tokenizer().encode("one two").ids
    whole = complete(server, **IDLE).json()
    events = wire.events_of(complete(server, prompt=tokens, stream=True))
    assert whole["content"] == "".join(each["content"] for each in events) == stock("one two", 8)
    assert (events[-1]["stop"], events[-1]["timings"]["predicted_n"]) == (True, 8)
    shaped = complete(server, json_schema=steering.PET, n_predict=-1).json()
    jsonschema.validate(json.loads(shaped["content"]), steering.PET)
    assert "n_probs" in complete(server, n_probs=3).json()["error"]["message"]


def test_n_cmpl_gives_as_many_choices_or_is_refused(server):
    choices = complete(server, n_cmpl=3, temperature=3, seed=1).json()
    assert [choice["index"] for choice in choices] == [0, 1, 2]
    assert len({choice["content"] for choice in choices}) == 3
    chat = server.http.post(wire.CHAT, json=wire.body(wire.CHAT, n_cmpl=2))
    assert len(chat.json()["choices"]) == 2
    refused = server.http.post(wire.MESSAGES, json=wire.body(wire.MESSAGES, n_cmpl=2))
    assert "n_cmpl" in wire.error_of(wire.MESSAGES, refused.json())


@pytest.mark.parametrize("path", [wire.CHAT, wire.COMPLETIONS])
def test_openais_routes_end_with_timings(server, path):
    whole = server.http.post(path, json=wire.body(path, tokens=5)).json()
    last = wire.events_of(server.http.post(path, json=wire.body(path, tokens=5, stream=True)))[-1]
    for timings in (whole["timings"], last["timings"]):
        assert timings["predicted_n"] == 5
        assert timings["cache_n"] + timings["prompt_n"] == whole["usage"]["prompt_tokens"]


def test_props_tell_the_context_and_the_defaults(several):
    props = several.http.get("/props").json()
    assert props["default_generation_settings"] == {"n_ctx": 4096, "params": {"temperature": 0}}
    assert not props["modalities"]["vision"]
    assert several.http.get("/props", params={"model": "seer"}).json()["modalities"]["vision"]


def test_content_is_tokenised_without_a_bos_unless_asked(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(), tmp_path / "opener")
    bos = tiny.SPECIAL_TOKENS[0]
    coder = Tokenizer.from_file(str(folder / "tokenizer.json"))
    first = coder.token_to_id(bos)
    plain = coder.encode("one two").ids
    coder.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=[(bos, first)])
    coder.save(str(folder / "tokenizer.json"))
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"bos_token": bos}))
    with serve("--model", folder) as server:

        def tokens(**request):
            return server.http.post("/tokenize", json=request).json()["tokens"]

        assert tokens(content="one two") == plain
        assert tokens(content="one two", add_special=True) == [first, *plain]
        assert tokens(prompt="one two") == tokens(content=f"{bos}one two") == [first, *plain]
        text = server.http.post("/detokenize", json={"tokens": plain}).json()
        assert text == {"prompt": "one two", "content": "one two"}
