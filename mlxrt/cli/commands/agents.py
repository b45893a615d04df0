"""How each coding agent is pointed at a server, and kept there whatever else it is told."""

import json
import os
import re
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from mlxrt.errors import InvalidArgument
from mlxrt.system.terminal import notice
from mlxrt.system.text_files import parse_object

Environment = dict[str, str]

# With these the agent's work is done elsewhere, and no setting of ours can prevent it.
_ELSEWHERE = {
    "claude": ("--remote", "--cloud", "--teleport"),
    "codex": ("--remote", "--oss", "--local-provider"),
    "opencode": ("--attach",),
}
_COMMANDS_ELSEWHERE = {"codex": ("cloud", "cloud-tasks"), "opencode": ("attach",)}
_CODEX_PROVIDER = re.compile(r"\s*(profiles\..*\.)?model_provider\s*=")
_CODEX_TELEMETRY = ("analytics", "feedback")
_CLAUDE_MODELS = (
    *(f"ANTHROPIC_DEFAULT_{tier}_MODEL" for tier in ("FABLE", "OPUS", "SONNET", "HAIKU")),
    *("ANTHROPIC_MODEL", "ANTHROPIC_SMALL_FAST_MODEL", "CLAUDE_CODE_SUBAGENT_MODEL"),
)
_LONGEST_OUTPUT = 32_000  # their own default
# The least context that each can work in, and why.
_NEEDS = {
    "claude": (
        64_000,
        "it opens with about 28,000 tokens and keeps up to 33,000 free, so it compacts without end",
    ),
    **dict.fromkeys(("codex", "opencode"), (32_768, "its opening prompt takes much of that")),
}


class Target(NamedTuple):
    url: str
    key: str
    model: str
    context: int
    vision: bool = False

    @property
    def max_output(self) -> int:
        """Agents keep this much of the context free for a reply."""
        return min(self.context // 4, _LONGEST_OUTPUT)


def check_local(agent: str, arguments: list[str]) -> None:
    words = _split_config(arguments)[1] if agent == "codex" else arguments
    flags = [word.partition("=")[0] for word in _before_dashes(words)]
    found = [flag for flag in flags if flag in _ELSEWHERE[agent]]
    found += [word for word in words[:1] if word in _COMMANDS_ELSEWHERE.get(agent, ())]
    if found:
        raise InvalidArgument(f"with {found[0]}, {agent} would not use the local model: drop it")


def warn_of_short_context(agent: str, context: int, *, is_cut_by_memory: bool) -> None:
    least, why = _NEEDS[agent]
    if context >= least:
        return
    cure = "Choose a model with a longer context."
    if is_cut_by_memory:
        cure = "Choose a smaller model, or set kv_bits = 8 and run `mlxrt stop --quit`."
    notice(
        f"A context of {context:,} tokens is short for {agent}, which needs about {least:,}: "
        f"{why}. {cure}"
    )


def pointed_at(target: Target, agent: str, arguments: list[str]) -> tuple[list[str], Environment]:
    """The agent's arguments and environment."""
    environment = dict(os.environ)
    _bypass_proxies(target, environment)
    return _AGENTS[agent](target, arguments, environment), environment


def _bypass_proxies(target: Target, environment: Environment) -> None:
    exempt = environment.get("no_proxy") or environment.get("NO_PROXY")
    if exempt != "*":
        hosts = ",".join(filter(None, [exempt, urlsplit(target.url).hostname]))
        environment["no_proxy"] = environment["NO_PROXY"] = hosts


def _claude(target: Target, arguments: list[str], environment: Environment) -> list[str]:
    # Each cloud has a switch of this form, which wins over the URL, and new ones keep coming.
    for name in list(environment):
        if name.startswith("CLAUDE_CODE_USE_") or name == "ANTHROPIC_UNIX_SOCKET":
            del environment[name]
    # Or an `env` block in its own settings would win over these variables.
    environment["CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST"] = "1"
    # The user's own may be for a tier that is newer than our list.
    own = [name for name in environment if re.fullmatch(r"(ANTHROPIC|CLAUDE_CODE)_\w+_MODEL", name)]
    for name in (*_CLAUDE_MODELS, *own):
        environment[name] = target.model
    environment["ANTHROPIC_BASE_URL"] = target.url
    environment["ANTHROPIC_AUTH_TOKEN"] = target.key
    environment["ANTHROPIC_API_KEY"] = ""  # the user's real key is not for this server
    environment["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] = str(target.context)
    asked = environment.get("CLAUDE_CODE_MAX_OUTPUT_TOKENS", "")
    if not asked.isdecimal() or int(asked) > target.context // 4:
        environment["CLAUDE_CODE_MAX_OUTPUT_TOKENS"] = str(target.max_output)
    environment.setdefault("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1")
    return arguments


def _codex(target: Target, arguments: list[str], environment: Environment) -> list[str]:
    """Codex keeps only the -c flags of the deepest subcommand that has any, so all go first."""
    environment["MLXRT_AGENT_KEY"] = target.key  # as a flag, other users could read it
    own = _codex_config(environment)
    defaults: dict[str, object] = {"model": target.model, "model_context_window": target.context}
    for table in _CODEX_TELEMETRY:
        if "enabled" not in own.get(table, {}):
            defaults[f"{table}.enabled"] = False
    provider = {
        "model_provider": "mlxrt",
        "model_providers.mlxrt.name": "mlxrt",
        "model_providers.mlxrt.base_url": f"{target.url}/v1",
        "model_providers.mlxrt.wire_api": "responses",
        "model_providers.mlxrt.env_key": "MLXRT_AGENT_KEY",
    }
    for name, profile in own.get("profiles", {}).items():  # a profile's wins over the flag
        if "model_provider" in profile:
            provider[f"profiles.{name}.model_provider"] = "mlxrt"
    given, words = _split_config(arguments)
    for pair in filter(_CODEX_PROVIDER.match, given):
        notice(f"-c {pair} is left out, so that codex stays on the local model.")
    given = [pair for pair in given if not _CODEX_PROVIDER.match(pair)]
    flags = []
    for pair in (*_pairs(defaults), *given, *_pairs(provider)):  # a later one wins
        flags += ["-c", pair]
    return [*flags, *words]


def _codex_config(environment: Environment) -> dict[str, Any]:
    file = Path(environment.get("CODEX_HOME") or Path.home() / ".codex", "config.toml")
    try:
        return tomllib.loads(file.read_text(encoding="utf-8"))
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise InvalidArgument(f"{file} is not valid TOML: {error}") from None


def _pairs(config: Mapping[str, object]) -> list[str]:
    return [f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in config.items()]


def _split_config(arguments: list[str]) -> tuple[list[str], list[str]]:
    """The values of Codex's -c flags, in any spelling, and the other words."""
    pairs = []
    others = []
    words = iter(arguments)
    for word in words:
        joined = re.fullmatch(r"(?:--config=|-c=?)(.+)", word, re.DOTALL)
        if word == "--":
            others += [word, *words]
        elif word in ("-c", "--config"):
            pairs.append(next(words, ""))
        elif joined:
            pairs.append(joined[1])
        else:
            others.append(word)
    return pairs, others


def _before_dashes(words: list[str]) -> list[str]:
    return words[: words.index("--")] if "--" in words else words


def _opencode(target: Target, arguments: list[str], environment: Environment) -> list[str]:
    variable = "OPENCODE_CONFIG_CONTENT"
    config = parse_object(environment.get(variable) or "{}", variable)
    model = {
        "name": target.model,
        "limit": {"context": target.context, "output": target.max_output},
        # Without these it drops images.
        "modalities": {
            "input": ["text", "image"] if target.vision else ["text"],
            "output": ["text"],
        },
    }
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": "mlxrt",
        "options": {"baseURL": f"{target.url}/v1", "apiKey": target.key},
        "models": {target.model: model},
    }
    config["provider"] = config.get("provider", {}) | {"mlxrt": provider}
    config["enabled_providers"] = ["mlxrt"]  # or -m, or a sub-agent's own model, reaches a cloud
    config["model"] = config["small_model"] = f"mlxrt/{target.model}"
    environment[variable] = json.dumps(config)
    return arguments


# Each changes the child's environment, and returns its arguments.
_AGENTS: dict[str, Callable[[Target, list[str], Environment], list[str]]] = {
    "claude": _claude,
    "codex": _codex,
    "opencode": _opencode,
}
