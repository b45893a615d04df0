"""Each option is offered or refused by every way in. None is dropped."""

import io
import json
import subprocess
import sys
from contextlib import closing, nullcontext, suppress
from dataclasses import fields
from unittest import mock

import pytest
import typer

import mlxrt
from mlxrt.api.keywords import Keywords
from mlxrt.api.load_options import LoadOptions
from mlxrt.api.options import Options
from mlxrt.cli import app, settings
from mlxrt.cli.commands.serve import _served
from mlxrt.cli.options import LoadFlags
from mlxrt.runtime.loader import LocalLoader
from mlxrt.server.anthropic.request import MessagesRequest
from mlxrt.server.ollama.request import GenerateRequest, OllamaChatRequest
from mlxrt.server.openai.chat_completions import ChatRequest
from mlxrt.server.openai.completions import CompletionRequest
from mlxrt.server.openai.responses_request import ResponsesRequest
from mlxrt.server.parsing import parse
from mlxrt.server.refusal import Refusal
from mlxrt.system import paths
from tests.engine.support import engine_of
from tests.server import wire

TOOL = {"type": "function", "name": "f", "function": {"name": "f"}}
# For each option, JSON that asks for something other than its default.
VALUES = {
    **dict.fromkeys(("max_tokens", "top_k", "seed", "logprobs", "prompt_logprobs"), 3),
    **dict.fromkeys(("temperature", "top_p", "min_p", "typical_p", "repetition_penalty"), 0.25),
    **dict.fromkeys(("xtc_probability", "xtc_threshold"), 0.25),
    **dict.fromkeys(("frequency_penalty", "presence_penalty"), 0.25),
    **dict.fromkeys(("ignore_eos", "raw", "reasoning", "continue_final_message"), True),
    **dict.fromkeys(("parallel_tool_calls", "image_splitting"), False),
    **dict.fromkeys(("stop", "choices"), ("a", "b")),
    **dict.fromkeys(("regex", "grammar", "certificate", "sampler", "adapter"), "a"),
    "logits_processors": ["a"],
    **dict.fromkeys(("reasoning_budget", "repetition_context_size"), 3),
    **dict.fromkeys(("show_schema", "return_progress"), True),
    "strict_schema": False,
    "suffix": "a",
    "priority": "batch",
    "sampling": {"temperature": 0.25},
    "logit_bias": {"3": 1},
    "tools": [TOOL],
    "tool_choice": "required",
    "chat_template_kwargs": {"a": 1},
    "images": ["aGk="],
    "schema": {"type": "object"},
    "speculation": "off",
    "min_exactness": "approximate",
}
BODIES = {
    wire.CHAT: ChatRequest,
    wire.COMPLETIONS: CompletionRequest,
    wire.RESPONSES: ResponsesRequest,
    wire.MESSAGES: MessagesRequest,
    wire.OLLAMA_CHAT: OllamaChatRequest,
    wire.OLLAMA_GENERATE: GenerateRequest,
}


def test_the_typed_keywords_are_the_checked_ones():
    checked = {each.name for kind in (Options, mlxrt.Sampling) for each in fields(kind)}
    assert set(Keywords.__annotations__) == checked == set(VALUES)


@pytest.mark.parametrize("path", BODIES)
def test_a_dialect_drops_no_option(path):
    def job(body):
        try:
            return parse(bytearray(json.dumps(body).encode()), BODIES[path]).job()
        except Refusal:
            return "refused"

    plain = wire.body(path)
    with_tool = plain | {"tools": [TOOL | {"type": "custom"} if path == wire.MESSAGES else TOOL]}
    for name, value in VALUES.items():
        # Ollama's dialect names a setting that has no effect in `job.ignored`.
        base = with_tool if name == "parallel_tool_calls" and job(with_tool) != "refused" else plain
        assert job(base) != "refused"
        assert job(base | {name: value}) != job(base), name
        if "options" in base:
            assert job(base | {"options": base["options"] | {name: value}}) != job(base), name


@pytest.fixture
def submitted(monkeypatch):
    """Runs the command, and gives the options that reach its backend, or None if it refuses."""
    command = typer.main.get_command(app)

    def run(*arguments, stdin="hi"):
        backend = mock.Mock(defaults=mlxrt.Sampling())
        backend.info.adapters = ()
        backend.submit.side_effect = backend.submit_turn.side_effect = mlxrt.MlxrtError("enough")
        monkeypatch.setattr(LoadFlags, "open", lambda *_: nullcontext(backend))
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        with suppress(SystemExit, mlxrt.MlxrtError):
            command.main(arguments)
        call = backend.submit.call_args or backend.submit_turn.call_args
        return call and call.args[1]

    return run


@pytest.mark.parametrize("command", [("generate",), ("chat", "--no-save")])
def test_a_flag_is_never_dropped(submitted, command, tmp_path):
    plain, offered = submitted(*command), set()
    for name, value in VALUES.items():
        if name in ("speculation", "adapter"):  # those flags are options of loading
            continue
        if name in ("schema", "grammar"):
            (value := tmp_path / name).write_text(json.dumps(VALUES[name]))
        flag = f"--{'no-' * (value is False)}{name.replace('_', '-')}"
        options = submitted(*command, flag, *([] if isinstance(value, bool) else [str(value)]))
        assert options != plain, name
        offered |= {name} if options else set()
    assert {"temperature", "max_tokens", "reasoning", "image_splitting"} <= offered


def test_a_batch_line_takes_every_option_that_json_can_hold(submitted):
    def line(**options):
        return submitted("generate", "--batch", "-", stdin=json.dumps({"prompt": "hi"} | options))

    plain = line()
    for name, value in VALUES.items():
        options = line(**{name: value})
        assert options != plain and (options is None) == (
            name in ("sampler", "logits_processors", "sampling")
        ), name


@pytest.mark.parametrize("command", ["generate", "chat", "run", "serve"])
def test_every_option_of_load_is_a_flag(command):
    flags = {each.name for each in typer.main.get_command(app).commands[command].params}
    assert {each.name for each in fields(LoadOptions)} - flags == {"adapters"}  # --adapter NAME=


def test_a_switch_of_load_reaches_the_model_from_a_flag_and_from_the_settings(
    checkpoint, tmp_path, monkeypatch, capsys
):
    def shares(*flags):
        with suppress(SystemExit):
            typer.main.get_command(app).main(["doctor", "--model", str(checkpoint()), *flags])
        return capsys.readouterr().out

    monkeypatch.setenv("MLXRT_HOME", str(tmp_path))
    assert "copie" not in shares() and "copie" in shares("--no-share-prefixes")
    paths.settings_path().parent.mkdir(parents=True, exist_ok=True)
    paths.settings_path().write_text("share-prefixes = false")
    assert settings.read().defaults == {"share_prefixes": False}
    assert "copie" in shares() and "copie" not in shares("--share-prefixes")


def test_help_reads_the_table_without_a_slow_import():
    command = [sys.executable, "-X", "importtime", "-m", "mlxrt", "serve", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "--no-share-prefixes" in result.stdout and "mlxrt.api.options" in imported
    assert not imported & {"mlx.core", "numpy", "transformers", "fastapi"}


@pytest.mark.parametrize("compiles", [False, True])
def test_the_switch_for_compiling_in_python_and_on_a_server(checkpoint, compiles):
    with mlxrt.load(checkpoint(), compile=compiles) as model:
        assert engine_of(model).packed.compiles is compiles
    with closing(LocalLoader(LoadOptions())) as loader:
        listing = loader.locate(str(checkpoint()))
        for flags, kept in (({"compile": compiles}, {}), ({}, {"compile": compiles})):
            [served] = _served([listing], LoadFlags(**flags), settings.Settings(defaults=kept))
            assert served.load(loader).engine.packed.compiles is compiles
