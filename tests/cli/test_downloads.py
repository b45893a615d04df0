"""Models by short names, and `pull`, `list` and `rm`, against a hub of our own."""

import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from mlxrt.checkpoints import names
from mlxrt.checkpoints.finding import locate
from mlxrt.checkpoints.hub_cache import repositories
from tests.cli.test_machine import facts
from tests.mock_hub import REPOSITORY
from tests.retrieval.checkpoints import write_embedder

KNOWN = ["Qwen/Qwen3-4B-Instruct", "Qwen/Qwen3-8B", "Qwen/Qwen3-8B-Base", "acme/tiny"]


@pytest.fixture(autouse=True)
def _only_our_models(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("4b", "Qwen/Qwen3-4B-Instruct"),
        ("qwen3:4b", "Qwen/Qwen3-4B-Instruct"),
        ("QWEN3-8B", "Qwen/Qwen3-8B"),
        ("qwen/qwen3-8b", "Qwen/Qwen3-8B"),
        ("tiny:latest", "acme/tiny"),
        ("Qwen/Qwen3-4B", None),
        ("gpt2", None),
    ],
)
def test_a_part_of_a_name(typed, meant):
    assert names.pick(typed, {name: name for name in KNOWN}) == meant


def test_a_part_that_fits_several_names_them():
    with pytest.raises(ValueError, match="several models: Qwen/Qwen3-8B, Qwen/Qwen3-8B-Base"):
        names.pick("8b", {name: name for name in KNOWN})


def test_pull_list_run_and_rm(run, hub, monkeypatch):
    assert f"{REPOSITORY} is on disk: " in run("pull", REPOSITORY).err
    assert run("list").out == run("models").out != ""
    hub.requests.clear()
    result = run("run", "TIN", "Hi", "--max-tokens", 1)
    assert (result.code, hub.requests) == (0, []) and f"TIN is {REPOSITORY}." in result.err
    for command in (["generate", "Hi", "-m"], ["pull"], ["rm"], ["serve", "--port=0", "-m"]):
        assert f"did you mean {REPOSITORY}?" in run(*command, "tinny").err
    assert "add --yes" in run("rm", "tin", stdin=b"y\n").err
    assert "--yes needs a model's whole name" in run("rm", "tin", "--yes").err
    for answer, left in (("n", [REPOSITORY]), ("y", [])):
        result = run("rm", "tin", stdin=answer.encode() + b"\n", typed=True)
        assert f"Delete {REPOSITORY} (" in result.err
        assert repositories() == left


def test_fits_streams_and_does_not_fit_are_told_apart(run, hub, checkpoint):
    folder = checkpoint("qwen3_moe", num_hidden_layers=8, num_experts=64, moe_intermediate_size=128)
    hub.files = {file.name: file.read_bytes() for file in folder.iterdir()}
    assert "will not fit" in run("pull", REPOSITORY, "--memory-limit", "4MB").err
    assert "so it streams" in run("pull", REPOSITORY, "--memory-limit", "20MB").err
    for limit, verdict in (("1GB", "yes"), ("20MB", "streams"), ("4MB", "no")):
        assert run("list", "--memory-limit", limit).out.split()[-1] == verdict
    assert "streams: 48" in run("doctor", "-m", REPOSITORY, "--memory-limit", "20MB").out


def test_an_embedding_model_is_pulled_and_listed(run, hub, tmp_path):
    folder = write_embedder(tmp_path, "bert")
    paths = [path for path in folder.rglob("*") if path.is_file()]
    hub.files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
    assert f"{REPOSITORY} is on disk: " in run("pull", REPOSITORY).err
    assert run("list").out.splitlines()[1].split()[:2] == [REPOSITORY, "bert"]


def test_what_will_not_fit_is_said_before_the_download(run, hub, monkeypatch):
    assert "will not fit in memory" in run("pull", REPOSITORY, "--memory-limit", "1KB").err
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
        assert "of disk, but" in run("pull", REPOSITORY).err
    assert hub.served == []
    assert run("pull", REPOSITORY, "--memory-limit", "1KB", "--yes").code == 0
    assert "model.safetensors" in hub.served


@pytest.mark.parametrize("answer", [False, True])
def test_on_a_mac_a_download_may_count_on_purgeable_space(run, hub, monkeypatch, answer):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    monkeypatch.setattr("mlxrt.checkpoints.hub.platform", SimpleNamespace(system=lambda: "Darwin"))
    monkeypatch.setattr("mlxrt.system.terminal.can_ask", lambda: True)
    monkeypatch.setattr("mlxrt.system.terminal.agrees", lambda question: answer)
    assert (run("pull", REPOSITORY).code == 0) == ("model.safetensors" in hub.served) == answer


@pytest.mark.parametrize("moved", [False, True])
def test_lm_studios_models_are_found_and_left_alone(run, checkpoint, tmp_path, moved):
    models = tmp_path / ("disk" if moved else ".lmstudio/models")
    if moved:
        (tmp_path / "studio").mkdir()
        (tmp_path / ".lmstudio-home-pointer").write_text(f"{tmp_path / 'studio'}\n")
        (tmp_path / "studio/settings.json").write_text(json.dumps({"downloadsFolder": str(models)}))
    folder = shutil.copytree(checkpoint(), models / "acme/Little-MLX")
    (models / "acme/Little-GGUF").mkdir()
    (models / "acme/Little-GGUF/little.gguf").touch()
    assert [line.split()[0] for line in run("list").out.splitlines()] == ["NAME", "acme/Little-MLX"]
    assert {names.resolve(typed, {}) for typed in ("little", "acme/Little-MLX")} == {str(folder)}
    assert {locate(typed).path for typed in ("little-mlx", "acme/Little-MLX")} == {folder}
    assert names.complete("little") == "little"  # a program gets no part of a name
    assert "LM Studio" in run("rm", "little", "--yes").err
    assert folder.exists()


def test_models_in_folders_of_your_own(run, home, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(), tmp_path / "disk/Kept-Aside")
    (home / "settings.toml").write_text(f'model_dirs = ["{tmp_path}/disk", "/unplugged"]')
    [listed] = json.loads(run("list", "--json").out)
    assert (listed["name"], listed["path"], listed["fits"]) == ("Kept-Aside", str(folder), "yes")
    assert run("run", "kept", "Hi", "--max-tokens", 1).code == 0
    assert "a folder of yours" in run("rm", "Kept-Aside", "--yes").err and folder.exists()


def test_show_describes_a_model_and_its_settings_without_the_hub(run, hub, home, model):
    assert "`mlxrt pull` downloads it" in run("show", REPOSITORY).err and hub.requests == []
    run("pull", REPOSITORY)
    (home / "settings.toml").write_text('aliases.pirate = "tiny"\nmodels.pirate.system = "Arr."')
    found = facts(run("show", "pirate"))
    assert found["Architecture"] == f"llama, {model.info.parameters:,} parameters"
    assert found["Context length"] == f"{model.context_length:,} tokens"
    assert found["system"] == '"Arr."' and "system" not in facts(run("show", "tiny"))


def test_the_shell_completes_the_names_of_models(run, hub):
    run("pull", REPOSITORY)

    def offered(line):
        asking = {"_MLXRT_COMPLETE": "complete_bash", "COMP_WORDS": line, "COMP_CWORD": "3"}
        command = [sys.executable, "-m", "mlxrt"]
        return subprocess.check_output(command, env=hub.environment | asking, text=True).split()

    assert offered("mlxrt chat -m ti") == ["tiny"]
    assert offered("mlxrt rm -y ac") == [REPOSITORY]


@pytest.mark.parametrize(
    ("typed", "search"),
    [
        ("qwen3:8b", "qwen3-8b"),
        ("hf.co/acme/Little-GGUF:Q4_K_M", "Little"),
        ("models/Little-7B.Q4_K_M.gguf", "Little-7B"),
        (REPOSITORY, "Tiny-Instruct"),
    ],
)
def test_gguf_and_ollamas_names_are_told_how_to_get_an_mlx_build(run, hub, typed, search):
    hub.files = {"tiny-Q4_K_M.gguf": b"GGUF"}
    hub.info = {"cardData": {"base_model": ["acme/Tiny-Instruct"]}}
    for command in (["pull"], ["generate", "Hi", "-m"]):
        told = run(*command, typed).err
        assert "GGUF" in told and f"library=mlx&search={search} " in told and "--bits 4" in told
    assert ("mlxrt pull acme/Tiny-Instruct" in told) == (typed == REPOSITORY)
