"""A table job reads a column of image paths."""

import csv
import subprocess
import sys

import mlxrt
from tests.vision.seeing import picture


def test_each_row_sees_its_own_page(sighted, tmp_path):
    scans = tmp_path / "scans"
    scans.mkdir()
    for seed in (0, 1):
        (scans / f"page {seed}.png").write_bytes(picture(seed))
    (scans / "pages.csv").write_text("File\npage 0.png\nmissing.png\n page 1.png\n")
    command = [sys.executable, "-m", "mlxrt", "generate", "--model", sighted("glm_ocr")]
    command += ["--batch", "scans/pages.csv", "--template", "Read it.", "--image-column", "file"]
    command += ["--max-tokens", "6", "--temp", "0", "--output", "out.csv"]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True).returncode == 1

    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        first, missing, second = csv.DictReader(file)
    assert "missing.png" in missing["error"]
    assert first["reply"] != second["reply"]
    with mlxrt.load(sighted("glm_ocr")) as model:
        for seed, row in enumerate((first, second)):
            alone = model.generate("Read it.", images=picture(seed), max_tokens=6, temperature=0)
            assert row["reply"] in (alone.text, f"'{alone.text}")
