"""Server processes that the tests share, and the official clients pointed at them."""

import pytest

from tests.server import steering
from tests.server.process import serve
from tests.vision import seeing

KEY = "sesame"


@pytest.fixture(scope="session")
def server(checkpoint):
    """One tiny model behind a key."""
    flags = ["--allow-origin", "https://app.example", "--allow-host", "proxy.example"]
    flags += ["--allow-origin", "vscode-webview://*"]
    with serve("--model", checkpoint(), *flags, api_key=KEY) as running:
        yield running
        assert "Traceback" not in running.log


@pytest.fixture(scope="session")
def seer(tmp_path_factory):
    return seeing.write_checkpoint(tmp_path_factory.mktemp("models") / "seer", "idefics3")


@pytest.fixture(scope="session")
def several(checkpoint, seer):
    """A plain model, a reasoning one as the default and one that sees, with request defaults."""
    thinker = steering.write_thinker(checkpoint(), seer.with_name("thinker"))
    models = (f"--model={folder}" for folder in (checkpoint(), thinker, seer))
    flags = ["--default-model", "thinker", "--max-tokens", 40, "--temp", 0]
    with serve(*models, *flags, api_key=KEY) as running:
        yield running
        assert "Traceback" not in running.log


@pytest.fixture(scope="session")
def stock(checkpoint):
    """Stock mlx-lm's greedy reply to messages or raw text, as an independent reference."""
    import mlx_lm

    model, tokenizer = mlx_lm.load(str(checkpoint()))

    def generate(prompt, tokens, **template):
        if not isinstance(prompt, str):
            template.setdefault("add_generation_prompt", True)
            prompt = tokenizer.apply_chat_template(prompt, tokenize=False, **template)
        steps = mlx_lm.stream_generate(model, tokenizer, prompt, max_tokens=tokens)
        return tokenizer.decode([step.token for step in steps])

    generate.model = model
    return generate
