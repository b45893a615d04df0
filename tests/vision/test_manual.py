"""The example of docs/images.md, on a tiny checkpoint."""

from PIL import Image

from tests import tiny
from tests.manual import ROOT, run_examples


def test_the_example_encodes_its_image_once(sighted, work, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (48, 48), "red").save("photo.jpg")
    replacing = {tiny.SMOL_VLM: str(sighted("idefics3")), "chat(": "chat(max_tokens=4, "}
    scope = run_examples(ROOT / "docs/images.md", replacing=replacing)
    assert len(scope["chat"].messages) == 4
    assert work["encode"] == 1
