"""The tiny models that every other test leans on."""

from pathlib import Path

import mlx_lm
import pytest

from tests import tiny
from tests.architectures import CANNOT_RUN


def defines_a_model(file):
    text = file.read_text()
    return "\nclass Model(" in text or " import Model " in text


def test_every_architecture_is_accounted_for():
    files = (Path(mlx_lm.__file__).parent / "models").glob("*.py")
    names = {file.stem for file in files if defines_a_model(file)}
    assert names == {*tiny.ARCHITECTURES, *CANNOT_RUN}


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "mamba2"])
def test_output_is_varied_and_depends_on_the_context(checkpoint, architecture):
    model, tokenizer = mlx_lm.load(checkpoint(architecture))

    def reply(prompt):
        steps = mlx_lm.stream_generate(model, tokenizer, prompt, max_tokens=16)
        return [step.token for step in steps]

    first, second = reply("the red cat is in the"), reply("the blue dog is in the")
    assert len(set(first)) >= 8
    assert first != second
