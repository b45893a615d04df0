"""A real checkpoint, through the command."""

import mlx.core as mx
import pytest
from PIL import Image, ImageDraw

from mlxrt.checkpoints.finding import locate
from mlxrt.cli import main
from tests import tiny
from tests.vision.seeing import Reference, asking


@pytest.mark.slow
def test_the_command_names_a_colour_as_mlx_vlm_does(tmp_path, capsys):
    image = Image.new("RGB", (256, 256), "white")
    ImageDraw.Draw(image).ellipse((40, 40, 216, 216), fill="blue")
    image.save(path := tmp_path / "shape.png")
    question = "What colour is the circle?"
    flags = ["--image", str(path), "--no-image-splitting", "--temp", "0", "--max-tokens", "12"]
    with pytest.raises(SystemExit) as ended:
        main(["generate", "-m", tiny.SMOL_VLM, *flags, question])
    printed = capsys.readouterr().out
    assert not ended.value.code
    assert "blue" in printed.lower()

    from mlx_vlm import stream_generate

    reference = Reference(locate(tiny.SMOL_VLM).path)
    reference.model.set_dtype(mx.float32)
    reference.processor.image_processor.do_image_splitting = False
    prompt = reference.text([asking(path.read_bytes(), question)])
    steps = stream_generate(
        reference.model, reference.processor, prompt, [image], max_tokens=12, temperature=0
    )
    assert printed.strip() == "".join(step.text for step in steps).strip()
