"""Whatever flags and variables come along, a launched agent talks to the local server."""

import json
import re
import tomllib

import pytest

from mlxrt.cli.commands import agents
from mlxrt.errors import InvalidArgument

TARGET = agents.Target("http://127.0.0.1:9", "key", "tiny", 512)


@pytest.fixture(autouse=True)
def codex_home(tmp_path, monkeypatch):
    monkeypatch.setenv("CODEX_HOME", str(tmp_path))
    return tmp_path


def codex(*arguments):
    """The settings in effect, where a later flag wins, and the words after the last of them."""
    words, config = agents.pointed_at(TARGET, "codex", list(arguments))[0], {}
    while words[:1] == ["-c"]:
        key, _, value = words[1].partition("=")
        config[key] = tomllib.loads(f"value = {value}")["value"]
        del words[:2]
    return config, words


@pytest.mark.parametrize("flag", [["-c", "x=1"], ["--config", "x=1"], ["--config=x=1"], ["-cx=1"]])
def test_no_config_flag_is_left_on_a_subcommand_to_hide_ours(flag):
    config, words = codex("exec", *flag, "-c", 'model_provider="openai"', "--", "-c", "text")
    assert words == ["exec", "--", "-c", "text"]
    assert (config["x"], config["model_provider"]) == (1, "mlxrt")


def test_a_codex_profile_stays_local_and_telemetry_is_off_unless_chosen(codex_home):
    assert codex()[0]["analytics.enabled"] is False
    assert codex("-c", "analytics.enabled=true")[0]["analytics.enabled"] is True
    text = '[analytics]\nenabled = true\n[profiles.work]\nmodel_provider = "azure"'
    (codex_home / "config.toml").write_text(text)
    config, _ = codex("--profile", "work")
    assert config["profiles.work.model_provider"] == "mlxrt"
    assert "analytics.enabled" not in config


def test_claude_loses_every_clouds_switch(monkeypatch):
    quiet = "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"
    for name in ("MANTLE", "BEDROCK", "NEXT_CLOUD"):
        monkeypatch.setenv(f"CLAUDE_CODE_USE_{name}", "1")
    monkeypatch.setenv("no_proxy", "intranet")
    monkeypatch.delenv(quiet, raising=False)
    environment = agents.pointed_at(TARGET, "claude", [])[1]
    assert not [name for name in environment if name.startswith("CLAUDE_CODE_USE_")]
    assert environment["CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST"] == environment[quiet] == "1"
    assert environment["NO_PROXY"] == "intranet,127.0.0.1"
    monkeypatch.setenv(quiet, "")
    assert agents.pointed_at(TARGET, "claude", [])[1][quiet] == ""


def test_opencode_has_no_other_provider():
    environment = agents.pointed_at(TARGET, "opencode", ["-m", "anthropic/any"])[1]
    assert json.loads(environment["OPENCODE_CONFIG_CONTENT"])["enabled_providers"] == ["mlxrt"]


@pytest.mark.parametrize(
    "command", ["codex -c x=1 cloud", "codex exec --oss", "claude --remote=Go", "opencode attach"]
)
def test_what_would_run_elsewhere_is_refused(command):
    agent, *arguments = command.split()
    with pytest.raises(InvalidArgument, match="would not use the local model"):
        agents.check_local(agent, arguments)


def test_every_tier_of_claudes_is_the_local_model(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_DEFAULT_NEXT_MODEL", "claude-next")
    environment = agents.pointed_at(TARGET, "claude", [])[1]
    tiers = ("FABLE", "OPUS", "SONNET", "HAIKU", "NEXT")
    names = [f"ANTHROPIC_DEFAULT_{tier}_MODEL" for tier in tiers]
    assert {environment[name] for name in (*names, "ANTHROPIC_SMALL_FAST_MODEL")} == {"tiny"}


@pytest.mark.parametrize(
    ("context", "own", "expected"),
    [
        (64_000, "", 16_000),
        (262_144, "", 32_000),
        (64_000, "4096", 4096),
        (64_000, "64000", 16_000),
    ],
)
def test_claudes_output_is_capped(monkeypatch, context, own, expected):
    monkeypatch.setenv("CLAUDE_CODE_MAX_OUTPUT_TOKENS", own)
    environment = agents.pointed_at(TARGET._replace(context=context), "claude", [])[1]
    assert environment["CLAUDE_CODE_MAX_OUTPUT_TOKENS"] == str(expected)


def test_claude_is_warned_of_a_context_that_is_enough_for_codex(capsys):
    def warning(agent, context, by_memory=True):
        agents.warn_of_short_context(agent, context, is_cut_by_memory=by_memory)
        return " ".join(capsys.readouterr().err.split())

    assert warning("codex", 55_000) == warning("claude", 64_000) == ""
    assert re.search("compacts without end.*kv_bits", warning("claude", 55_000))
    assert "a longer context" in warning("claude", 8192, by_memory=False)


@pytest.mark.parametrize(("vision", "inputs"), [(False, ["text"]), (True, ["text", "image"])])
def test_opencode_is_told_whether_the_model_sees(vision, inputs):
    environment = agents.pointed_at(TARGET._replace(vision=vision), "opencode", [])[1]
    provider = json.loads(environment["OPENCODE_CONFIG_CONTENT"])["provider"]["mlxrt"]
    assert provider["models"]["tiny"]["modalities"] == {"input": inputs, "output": ["text"]}
