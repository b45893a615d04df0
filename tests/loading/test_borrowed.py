"""Families that only mlx-vlm has give its logits. `tools/sweep.py` runs all of them."""

import mlx.core as mx
import pytest
from numpy.testing import assert_allclose

import mlxrt
from mlxrt.checkpoints import vlm
from tests import borrowed
from tests.engine.support import ids


@pytest.mark.parametrize(
    ("family", "tier"),
    [("cohere2_moe", "routed"), ("lfm3", "hybrid"), ("olmo", "serial")],
)
def test_sessions_in_one_pass_have_mlx_vlms_logits(tmp_path, family, tier):
    from mlx_vlm.models.cache import make_prompt_cache
    from mlx_vlm.utils import load_model

    folder = borrowed.write_checkpoint(tmp_path, family)
    prompts = [ids(0, 30), ids(1, 7)]
    with mlxrt.load(folder) as model:
        assert model.info.tier == tier
        sessions = [model.session() for _ in prompts]
        model.prefill({each: prompt[:-1] for each, prompt in zip(sessions, prompts, strict=True)})
        model.prefill({each: prompt[-1:] for each, prompt in zip(sessions, prompts, strict=True)})
        found = [session.pending.logits for session in sessions]
    language = load_model(folder).language_model
    for logits, prompt in zip(found, prompts, strict=True):
        expected = language(mx.array([prompt]), cache=make_prompt_cache(language)).logits[0, -1]
        assert_allclose(logits, expected, atol=1e-3)


def test_without_the_extra_the_error_gives_the_command(tmp_path, monkeypatch):
    folder = borrowed.write_checkpoint(tmp_path, "lfm3")
    monkeypatch.setattr(vlm, "find_spec", lambda name: None)
    with pytest.raises(mlxrt.LoadError, match=r"lfm3.*pip install .*'mlx-vlm"):
        mlxrt.load(folder)
