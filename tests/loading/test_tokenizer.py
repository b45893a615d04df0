import json

import pytest

from mlxrt.checkpoints.finding import locate
from mlxrt.errors import LoadError
from mlxrt.loading.tokenizer import load_tokenizer


def test_end_tokens_come_from_the_generation_config(folder):
    (folder / "generation_config.json").write_text('{"eos_token_id": [0, 2]}')
    assert load_tokenizer(locate(folder)).eos_token_ids == {0, 2}


@pytest.mark.parametrize(
    "config",
    [
        {"num_attention_heads": 5},
        {"model_type": "exaone4", "sliding_window": 16, "sliding_window_pattern": "LG"},
    ],
)
def test_a_config_that_transformers_refuses(folder, edit, config):
    edit("config.json", **config)
    tokenizer = load_tokenizer(locate(folder))
    assert tokenizer.decode(tokenizer.encode("hello wörld")) == "hello wörld"


def test_a_template_kept_for_a_processor(folder):
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(
        json.dumps({"chat_template": "{{ messages[0].role }}"})
    )
    tokenizer = load_tokenizer(locate(folder))
    assert (
        tokenizer.apply_chat_template([{"role": "user", "content": ""}], tokenize=False) == "user"
    )


def test_a_damaged_or_missing_tokenizer(folder):
    (folder / "tokenizer.json").write_text('{"model": ')
    with pytest.raises(LoadError, match=r"cannot load the tokenizer.*fetch it again"):
        load_tokenizer(locate(folder))
    (folder / "tokenizer.json").unlink()
    with pytest.raises(LoadError, match="has no tokenizer"):
        load_tokenizer(locate(folder))
