"""A checkpoint's own code runs only when it is trusted, and nobody is asked on the terminal."""

import builtins

import pytest
from transformers import dynamic_module_utils

from mlxrt.checkpoints.finding import locate
from mlxrt.errors import LoadError
from mlxrt.loading.tokenizer import load_tokenizer
from mlxrt.loading.weights import load_weights


@pytest.fixture
def ran(folder, tmp_path, monkeypatch):
    """Gives the checkpoint an own.py, and returns the file that appears when it runs."""
    marker = tmp_path / "ran"
    (folder / "own.py").write_text(f"""
from mlx_lm.models.llama import Model, ModelArgs
from transformers import PreTrainedTokenizerFast
open({str(marker)!r}, "w").close()
class OwnTokenizer(PreTrainedTokenizerFast): pass
""")
    monkeypatch.setattr(builtins, "input", lambda prompt="": "y")
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    return marker


def test_a_model_file(folder, edit, ran):
    edit("config.json", model_type="own", model_file="own.py")
    with pytest.raises(LoadError, match="--trust-remote-code"):
        locate(folder)
    source = locate(folder, trust_remote_code=True)
    with pytest.raises(LoadError, match="--trust-remote-code"):
        load_weights(source, dtype="float32")
    assert not ran.exists()
    load_weights(source, dtype="float32", trust_remote_code=True)
    assert ran.exists()


def test_a_tokenizer_class(folder, edit, ran):
    own = {"AutoTokenizer": [None, "own.OwnTokenizer"]}
    edit("tokenizer_config.json", tokenizer_class="OwnTokenizer", auto_map=own)
    edit("config.json", model_type="lille-130m")  # transformers has no tokenizer for it.
    with pytest.raises(LoadError, match="--trust-remote-code"):
        load_tokenizer(locate(folder))
    assert not ran.exists()
    load_tokenizer(locate(folder), trust_remote_code=True)
    assert ran.exists()


def test_code_that_is_offered_but_not_needed(folder, edit, ran):
    edit("config.json", model_type="lille-130m", auto_map={"AutoConfig": "own.Config"})
    assert load_tokenizer(locate(folder)).eos_token == "<|im_end|>"
    assert not ran.exists()
