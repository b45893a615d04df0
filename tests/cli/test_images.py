"""`--image` and `/image`."""

import shlex

import pytest

import mlxrt
from mlxrt.cli.chat.conversation import Conversation
from mlxrt.cli.chat.slash_commands import handle
from tests.vision import seeing

OPTIONS = {"temperature": 0, "max_tokens": 6, "image_splitting": False}


@pytest.fixture(scope="module")
def sighted(tmp_path_factory):
    with mlxrt.load(
        seeing.write_checkpoint(tmp_path_factory.mktemp("eyes") / "m", "gemma3")
    ) as model:
        yield model


@pytest.fixture
def picture(tmp_path):
    path = tmp_path / "Ada's screen shot.png"
    path.write_bytes(seeing.picture(1))
    return path


def test_generate_shows_the_image(run, sighted, picture):
    flags = ("--image", picture, "--no-image-splitting", "--temp", 0, "--max-tokens", 6)
    expected = sighted.generate("What?", images=[picture], **OPTIONS).text
    assert expected != sighted.generate("What?", **OPTIONS).text
    assert run("generate", "-m", sighted.name, "What?", *flags).out.rstrip() == expected.rstrip()


@pytest.mark.parametrize(
    "quote", [str, shlex.quote, lambda p: p.replace(" ", r"\ ").replace("'", r"\'")]
)
def test_an_image_goes_with_one_message_and_survives_a_retry(sighted, picture, quote):
    conversation = Conversation(sighted._backend, OPTIONS, autosave=True, markdown=False)
    for line in (f"/image {quote(str(picture))} ", "What?", "/retry", "And?"):
        handle(conversation, line)
    expected = sighted.chat(**OPTIONS)
    expected.send("What?", images=[picture])
    expected.send("And?")
    assert conversation.chat.messages == expected.messages
