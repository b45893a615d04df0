"""The tower and the processor are read at the first image, as they were at the load."""

import json
import shutil

import mlx.core as mx
import pytest

import mlxrt
from tests.vision.seeing import picture

ASK = {"images": [picture(0)], "max_tokens": 6, "temperature": 0}


@pytest.fixture
def folder(sighted, tmp_path):
    return shutil.copytree(sighted("gemma3"), tmp_path / "model")


def retrained(folder, target):
    weights = {name: -array for name, array in mx.load(str(folder / "model.safetensors")).items()}
    mx.save_safetensors(str(target), weights, {"format": "mlx"})
    return target


@pytest.mark.parametrize("change", ["deleted", "replaced"])
def test_a_loaded_model_outlives_its_files(folder, tmp_path, change):
    with mlxrt.load(folder) as model:
        expected = model.generate("What?", **ASK).tokens
    with mlxrt.load(folder) as model:
        if change == "deleted":
            shutil.rmtree(folder)
        else:
            retrained(folder, tmp_path / "new.safetensors").replace(folder / "model.safetensors")
        assert model.generate("What?", **ASK).tokens == expected


def test_weights_that_are_overwritten_are_not_mixed_in(folder, tmp_path):
    with mlxrt.load(folder) as model:
        shutil.copyfile(
            retrained(folder, tmp_path / "new.safetensors"), folder / "model.safetensors"
        )
        with pytest.raises(mlxrt.ImageError, match="overwritten"):
            model.generate("What?", **ASK)
        assert model.generate("What?", max_tokens=2).tokens


@pytest.mark.parametrize(
    ("settings", "cause"),
    [(None, "has no preprocessor_config.json"), ({"do_pan_and_scan": True}, "do_pan_and_scan")],
)
def test_images_are_refused_rather_than_prepared_in_another_way(folder, settings, cause):
    for file in folder.glob("*processor_config.json"):
        file.unlink()
    if settings:
        (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    with mlxrt.load(folder) as model, pytest.raises(mlxrt.ImageError, match=cause):
        model.generate("What?", **ASK)
