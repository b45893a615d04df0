"""The real `ollama` command and the AI SDK, on loopback.

Each is opt-in. `OLLAMA_PROGRAM` names the first, and `AI_SDK_FOLDER` a folder in which
`npm install ai @ai-sdk/openai zod` has been run.
"""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests import tiny
from tests.server import steering
from tests.server.process import serve
from tests.server.steering import spelling


def opted_in(variable):
    return os.environ.get(variable) or pytest.skip(f"needs {variable}")


@pytest.fixture(scope="module")
def ollama(checkpoint, tmp_path_factory):
    program = opted_in("OLLAMA_PROGRAM")
    home = tmp_path_factory.mktemp("ollama")
    (home / "Modelfile").write_text("FROM tiny-llama\nSYSTEM Be brief.")
    with serve("--model", checkpoint(), "--temp", 0, "--max-tokens", 6) as server:
        # No proxy is passed on, and the cloud is off.
        environment = {"HOME": str(home), "OLLAMA_HOST": server.url, "OLLAMA_NO_CLOUD": "1"}

        def run(*words, status=0):
            options = {"env": environment, "cwd": home, "input": "", "text": True, "timeout": 60}
            result = subprocess.run([program, *words], capture_output=True, **options)
            assert result.returncode == status, result.stderr
            return result.stderr if status else result.stdout

        yield run


def test_ollamas_daily_commands_work(ollama, stock):
    assert "tiny-llama" in ollama("list")
    ollama("pull", "tiny-llama")
    assert "context length    4096" in ollama("show", "tiny-llama")
    assert "num_ctx" in ollama("show", "tiny-llama", "--parameters")
    reply = ollama("run", "tiny-llama", "hello", "--nowordwrap")
    assert reply.strip() == stock([{"role": "user", "content": "hello"}], 6).strip()
    assert "tiny-llama" in ollama("ps")
    ollama("stop", "tiny-llama")
    assert "tiny-llama" not in ollama("ps")


@pytest.mark.parametrize(
    ("command", "cure"),
    [
        ("pull qwen3:8b", "mlxrt pull"),
        ("create mine", "settings file that `mlxrt doctor`"),
        ("cp tiny-llama mine", "settings file that `mlxrt doctor`"),
        ("rm tiny-llama", "mlxrt rm"),
        ("push tiny-llama", "hf upload"),
        ("signin", "hf auth login"),
        ("signout", "hf auth login"),
    ],
)
def test_ollamas_other_commands_are_told_what_to_run(ollama, command, cure):
    assert cure in ollama(*command.split(), status=1)


@pytest.mark.parametrize("way", ["generateText", "streamText"])
def test_the_ai_sdk_shows_reasoning_and_keeps_it_through_a_tool_loop(request, way):
    folder = opted_in("AI_SDK_FOLDER")
    server = request.getfixturevalue("several")
    # The model thinks "AB", and then makes the call that is demanded, or says "CD".
    thinking = spelling("AB</think>")
    thinking["logit_bias"][str(steering.token("C"))] = 40
    thinking["logit_bias"][str(tiny.TURN_END)] = 20
    given = {"url": server.url, "key": server.api_key, "way": way}
    given["steering"] = [thinking, spelling("AB</think>CD")]
    result = subprocess.run(
        ["node", "--input-type=module"],
        input=Path(__file__).with_name("ai_sdk.mjs").read_text(),
        cwd=folder,
        env={"PATH": os.environ["PATH"], "GIVEN": json.dumps(given), "DO_NOT_TRACK": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    seen = json.loads(result.stdout)
    assert (seen["reasoning"], seen["text"], seen["calls"]) == (["AB", "AB"], "CD", 1)
    assert not seen["warnings"]

    def count(items):
        body = seen["lastRequest"] | {"input": items}
        return server.http.post("/v1/responses/input_tokens", json=body).json()["input_tokens"]

    sent = seen["lastRequest"]["input"]
    assert count(sent) > count([item for item in sent if item.get("type") != "reasoning"])
