"""Each setting of a checkpoint that changes its makers' output is honoured, or refused by name."""

import ast
import json
import re
from pathlib import Path

import mlx.core as mx
import pytest
import transformers
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

import mlxrt
from mlxrt.checkpoints import generation
from mlxrt.checkpoints.finding import locate
from mlxrt.loading import adapters, tokenizer
from tests import tiny
from tests.engine.support import greedy, ids
from tests.sources import fetch_source

PEFT_VERSION = "0.22.0"
# Arguments of transformers' own calls, which no checkpoint holds.
ARGUMENTS = {
    *("_commit_hash", "_from_auto", "_from_pipeline", "cache_dir", "code_revision", "config"),
    *("commit_message", "force_download", "gguf_file", "local_files_only", "mistral_format"),
    *("proxies", "repo_id", "revision", "save_jinja_files", "subfolder", "token", "tokenizer"),
    *("tokenizer_object", "tokenizer_type", "trust_remote_code", "use_fast"),
    "use_source_tokenizer",
}


def write(folder, name, **settings):
    (folder / name).write_text(json.dumps(settings))


def test_every_key_of_a_generation_config_is_listed():
    keys = vars(transformers.GenerationConfig())
    assert len(keys) > 60
    assert [key for key in keys if key not in generation.KEYS] == []


def test_every_key_of_a_tokenizer_config_is_listed():
    package = Path(transformers.__file__).parent
    files = [*package.glob("tokenization_[up]*.py"), package / "models/auto/tokenization_auto.py"]
    source = "".join(file.read_text() for file in files)
    keys = set(re.findall(r'kwargs\.(?:pop|get)\(\s*"(\w+)"', source)) - ARGUMENTS
    assert "add_bos_token" in keys
    assert [key for key in keys if key not in tokenizer.KEYS] == []


def test_every_key_of_a_peft_config_is_listed(pytestconfig):
    package = fetch_source(pytestconfig, "peft", PEFT_VERSION)
    source = (package / "config.py").read_text() + (package / "tuners/lora/config.py").read_text()
    keys = [
        line.target.id
        for node in ast.parse(source).body
        if getattr(node, "name", "") in ("PeftConfigMixin", "PeftConfig", "LoraConfig")
        for line in node.body
        if isinstance(line, ast.AnnAssign)
    ]
    assert {"use_dora", "peft_type", "revision"} <= set(keys)
    assert [key for key in keys if key not in adapters.PEFT_KEYS] == []


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_suppressed_tokens_are_never_written(folder, edit, file):
    with mlxrt.load(folder) as model:
        usual = model.generate(ids(0, 9), **greedy(8)).tokens
    write(folder, "generation_config.json")
    edit(file, suppress_tokens=[usual[0], 10**6], bad_words_ids=[[token] for token in usual[1:]])
    if file == "config.json":
        (folder / "generation_config.json").unlink()
    with mlxrt.load(folder) as model, model.session() as session:
        reply = model.generate(ids(0, 9), **greedy(30), logit_bias={usual[0]: 50})
        model.prefill({session: ids(0, 9)})
        row = mlxrt.DecodeInput(session, session.pending.token, mlxrt.Sampling(temperature=0))
        assert set(usual).isdisjoint(reply.tokens + model.decode([row]))


def test_the_checkpoints_stop_strings_end_a_reply(folder):
    write(folder, "generation_config.json", stop_strings="c", chat_format="a note")
    with mlxrt.load(folder) as model:
        assert model.generate("Hi", regex="abcd").text == "ab"


@pytest.mark.parametrize(
    "setting",
    [{"num_beams": 4}, {"no_repeat_ngram_size": 3}, {"bad_words_ids": [[1, 2]]}, {"top_h": 0.4}],
    ids=lambda setting: next(iter(setting)),
)
def test_what_cannot_be_honoured_is_refused_by_name(folder, setting):
    write(folder, "generation_config.json", **setting)
    with pytest.raises(mlxrt.LoadError, match=next(iter(setting))):
        mlxrt.load(folder)


@pytest.mark.parametrize(
    ("architecture", "settings", "has_bos"),
    [("llama", {"add_bos_token": True}, True), ("gemma4_text", {}, True), ("llama", {}, False)],
)
def test_a_raw_prompt_has_one_bos_if_the_model_needs_it(tmp_path, architecture, settings, has_bos):
    folder = tiny.write_checkpoint(tmp_path, architecture)
    own = json.loads((folder / "tokenizer_config.json").read_text())
    write(folder, "tokenizer_config.json", **own, **settings, bos_token="<|endoftext|>")
    words = Tokenizer.from_file(str(folder / "tokenizer.json")).encode("a cat").ids
    with mlxrt.load(folder) as model:
        assert model.tokenize("a cat", raw=True) == [tiny.END_OF_TEXT] * has_bos + words
        assert model.encode("<|endoftext|>a cat") == [tiny.END_OF_TEXT, *words]


@pytest.mark.parametrize("is_tekken", [True, False])
def test_a_mistral_conversion_gets_the_mended_pattern(folder, edit, is_tekken):
    pieces = [*pre_tokenizers.ByteLevel.alphabet(), *(f"unused{n}" for n in range(100_000))]
    backend = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, []))
    wrong = pre_tokenizers.Split(Regex(r"(?i:'s|'t)|\p{L}+|\p{N}{1,3}|."), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [wrong, pre_tokenizers.ByteLevel(False, False, False)]
    )
    backend.add_special_tokens(["[INST]"] * is_tekken)
    backend.save(str(folder / "tokenizer.json"))
    edit("config.json", model_type="mistral", transformers_version="4.50.0")
    theirs = transformers.AutoTokenizer.from_pretrained(folder, fix_mistral_regex=is_tekken)
    ours = tokenizer.load_tokenizer(locate(folder))
    ours, theirs = (
        t.backend_tokenizer.pre_tokenizer.pre_tokenize_str("'The 123") for t in (ours, theirs)
    )
    assert ours == theirs
    assert (ours[0][0] == "'The") == is_tekken


@pytest.mark.parametrize("stray", [mx.float16, mx.float32])
@pytest.mark.parametrize("names", [(".scales", ".biases"), ("norm.weight",)])
def test_tensors_of_another_float_type_do_not_widen_the_pass(tmp_path, stray, names, monkeypatch):
    monkeypatch.setattr("mlxrt.system.device.is_cpu", lambda: False)  # so it keeps its dtype
    file = tiny.write_checkpoint(tmp_path, dtype="bfloat16", bits=4) / "model.safetensors"
    stored = {k: v.astype(stray) if k.endswith(names) else v for k, v in mx.load(str(file)).items()}
    mx.eval(stored)
    mx.save_safetensors(str(file), stored)
    with mlxrt.load(tmp_path) as model:
        leaves = model._backend.engine.store.layout.layers
        assert {str(part.dtype) for leaf in leaves for part in leaf.plain} == {
            f"mlx.core.{model.info.dtype}"
        }
        assert model.info.dtype != "float16"
