"""`mlxrt generate`, and what all commands share."""

import json
import os
import re
import subprocess
import sys

import jsonschema
import mlx_lm
import pytest
from PIL import Image

from mlxrt.cli.options import parse_size
from tests.loading.test_weights import write_adapter
from tests.mock_hub import REPOSITORY

GREEDY = ("--temp", "0", "--max-tokens", "8")
SCHEMA = {
    "type": "object",
    "properties": {"é": {"enum": [1, 2]}},
    "required": ["é"],
    "additionalProperties": False,
}


@pytest.fixture
def generate(run, checkpoint):
    return lambda *arguments, **how: run("generate", "-m", checkpoint(), *arguments, **how)


def test_stdout_holds_mlx_lms_reply_and_nothing_else(generate, checkpoint):
    reference, tokenizer = mlx_lm.load(str(checkpoint()))
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi there"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    steps = mlx_lm.stream_generate(reference, tokenizer, prompt, max_tokens=8)
    expected = tokenizer.decode([step.token for step in steps])
    result = generate("Hi there", "--system-prompt", "Be brief.", *GREEDY)
    assert (result.code, result.out) == (0, expected.removesuffix("\n") + "\n")
    assert result.err == "The reply was cut at the limit of 8 tokens (--max-tokens).\n"


@pytest.mark.parametrize(
    ("arguments", "stdin"),
    [
        (["Hi", "there"], b""),
        (["--prompt", "Hi there"], b""),
        ([], b"Hi there\n"),
        (["-p", "-"], "Hi there\r\n".encode("utf-16")),
        (["Hi", "-"], b"there"),
    ],
)
def test_every_way_to_give_a_prompt(generate, model, arguments, stdin):
    expected = model.generate("Hi there", temperature=0, max_tokens=8).text
    assert generate(*arguments, *GREEDY, stdin=stdin).out.rstrip("\n") == expected.rstrip("\n")


def test_sampling_flags_reach_the_model(generate, model):
    options = {
        "temperature": 1.5, "top_k": 50, "top_p": 0.95, "min_p": 0.001, "typical_p": 0.9,
        "xtc_probability": 0.5, "xtc_threshold": 0.1, "repetition_penalty": 1.3,
        "frequency_penalty": 0.4, "presence_penalty": 0.2, "seed": 3, "max_tokens": 24,
    }  # fmt: skip
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    expected = model.generate("Hi", raw=True, **options).text
    assert generate("Hi", "--ignore-chat-template", *flags).out.rstrip() == expected.rstrip()


def test_a_stop_string_ends_the_reply_without_a_notice(generate):
    result = generate("Hi", "--regex", "red green blue", "--stop", "en bl")
    assert (result.out, result.err) == ("red gre\n", "")


def test_a_reply_that_fills_the_context_says_so(generate):
    assert "context limit of 48 tokens" in generate("Hi", "--temp", 0, "--max-context", 48).err


def test_a_draft_model_drafts_and_changes_nothing(generate, checkpoint):
    flags = ("--draft-model", checkpoint(), "--speculation", "draft-model")
    drafted = generate("Hi", *GREEDY, *flags, terminal=True)
    assert drafted.out == generate("Hi", *GREEDY, "--speculation", "off", terminal=True).out
    assert re.search(r"tok/s · context \d+/4,096 · drafts [1-9]", drafted.err)


def test_an_adapter_gives_mlx_lms_reply(generate, checkpoint, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", mlx_lm.load(str(checkpoint()))[0])
    reference, tokenizer = mlx_lm.load(str(checkpoint()), adapter_path=adapter)
    steps = mlx_lm.stream_generate(reference, tokenizer, "Hi", max_tokens=8)
    expected = tokenizer.decode([step.token for step in steps]).rstrip()
    assert generate("Hi", "--raw", *GREEDY, "--adapter-path", adapter).out.rstrip() == expected
    assert generate("Hi", "--raw", *GREEDY).out.rstrip() != expected


@pytest.mark.parametrize("command", ["chat", "generate", "doctor", "serve"])
def test_trouble_with_the_hub_is_one_line_with_its_cure(run, hub, command):
    def complaint(name):
        result = run(command, "-m", name, *["--port=0"] * (command == "serve"), stdin=b"Hi")
        assert result.code == 1 and result.err.count("mlxrt: ") == 1
        return result.err.splitlines()[-1]

    assert "check the spelling" in complaint("acme/typo")
    hub.refusal = 403, {"X-Error-Code": "GatedRepo"}
    assert "hf auth login" in complaint(REPOSITORY)
    hub.refusal = None
    hub.cut_off = "model.safetensors"
    assert "check the network" in complaint(REPOSITORY)


def test_prefixes_are_kept_in_the_cache_folder(generate, tmp_path):
    generate("Hi there. " * 100, *GREEDY, "--cache-dir", tmp_path / "kept")
    assert any(path.is_file() for path in (tmp_path / "kept").rglob("*"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_schema_file_in_any_encoding(generate, tmp_path, encoding):
    text = json.dumps(SCHEMA, ensure_ascii=False, indent=1).replace("\n", "\r\n")
    (tmp_path / "schema.json").write_bytes(text.encode(encoding))
    result = generate("Hi", "--schema", tmp_path / "schema.json", "--temp", 0)
    jsonschema.validate(json.loads(result.out), SCHEMA)


@pytest.mark.parametrize("grammar", ['start: "yes" | "no"', 'root ::= "yes" | "no"'])
def test_a_grammar_file(generate, tmp_path, grammar):
    (tmp_path / "grammar").write_text(grammar)
    assert generate("Hi", "--grammar", tmp_path / "grammar").out in ("yes\n", "no\n")


def test_escape_codes_are_text_on_a_terminal_and_unchanged_in_a_pipe(generate):
    arguments = ("Hi", "--regex", r"a\x1b\[2J\x07")
    assert generate(*arguments, terminal=True).out == "a\\x1b[2J\\x07\n"
    assert generate(*arguments).out == "a\x1b[2J\x07\n"


def test_reasoning_is_dimmed_on_stderr_and_can_be_turned_off(run, thinker):
    thinking = run("generate", "-m", thinker, "Hi", *GREEDY, terminal=True)
    assert thinking.out == ""
    assert re.match(r"\x1b\[2m(?!The reply)", thinking.err)
    direct = run("generate", "-m", thinker, "Hi", *GREEDY, "--no-reasoning")
    assert direct.out.strip()
    assert direct.err.startswith("The reply was cut")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "the prompt is empty"),
        (["Hi", "--prompt", "Ho"], "only one of"),
        (["Hi", "-m", "./gone/\x1b[31m"], "no folder"),
        (["Hi", "-m", "model.gguf"], "GGUF"),
        (["Hi", "--temp", "nan"], "temperature"),
        (["Hi", "--max-tokens", "-1"], "max_tokens"),
        (["Hi", "--kv-bits", "3"], "kv_bits"),
        (["Hi", "--adapter-path", "gone"], "adapter"),
        (["Hi", "--memory-limit", "1KB"], "--memory-limit"),
        (["Hi " * 100, "--max-context", "32"], "too long"),
        (["Hi\udc80"], "surrogate"),
        (["Hi", "--regex", "("], "regex"),
        (["Hi", "--regex", "a", "--schema", "b"], "only one of"),
        (["Hi", "--schema", "gone\x1b[31m\n.json"], r"gone\x1b[31m"),
        (["Hi", "--schema", "picture.png"], "picture.png is not"),
        (["Hi", "--image", "gone.png"], "no image file"),
        (["Hi", "--image", "picture.png", "--no-image-splitting"], "image"),
        (["Hi", "--raw", "--system", "Be brief."], "system prompt"),
    ],
)
def test_a_refusal_is_one_line(generate, arguments, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (8, 8)).save("picture.png")
    result = generate(*arguments)
    assert (result.code, result.out) == (1, "")
    assert re.fullmatch("mlxrt: [^\n\x1b]+\n", result.err)
    assert cause in result.err


def test_a_closed_pipe_is_quiet(checkpoint):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "mlxrt", "generate", "-m", checkpoint(), "Hi", "--temp", "0"]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, timeout=180)
    os.close(writer)
    assert (result.returncode, result.stderr) == (1, b"")


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "mlxrt", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = set(re.findall(r"\| +(\w+)", result.stderr))
    assert "typer" in imported
    assert not imported & {"mlx", "mlx_lm", "transformers", "fastapi", "prompt_toolkit"}
    assert {"chat", "generate", "models", "doctor"} <= set(result.stdout.split())


def test_sizes(run):
    sizes = {"8GB": 8 << 30, "1.5 g": 3 << 29, "512MiB": 512 << 20, "4096": 4096}
    assert {text: parse_size(text) for text in sizes} == sizes
    for text in ("-1GB", "1,5GB", "GB", "8 gallons"):
        assert "is not a size" in run("models", "--memory-limit", text).err
