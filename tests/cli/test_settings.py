"""The settings file, and the sampling that a person gets without one."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from mlxrt.cli import settings
from mlxrt.cli.options import LoadFlags
from mlxrt.system import paths
from tests.cli.test_machine import facts
from tests.polling import until
from tests.server.process import REAL, Server

FIXTURE = Path(__file__).parents[1] / "fixtures/settings-v1.toml"


@pytest.fixture
def write(home):
    return lambda text, encoding="utf-8": (home / "settings.toml").write_text(text, encoding)


def test_flags_win_over_an_aliass_table_and_that_over_the_defaults(
    run, home, checkpoint, model, monkeypatch
):
    shutil.copy(FIXTURE, home / "settings.toml")
    monkeypatch.chdir(checkpoint().parent)

    def reply(*flags, name="small"):
        return run("generate", "Hi", "-m", name, *flags).out.rstrip()

    def expected(system, count):
        return model.chat(system=system).send("Hi", temperature=0, max_tokens=count).text.rstrip()

    assert reply() == expected("Be brief.", 5)
    assert reply(name="tiny-llama") == expected(None, 3)
    assert reply("--max-tokens", 7, "--system", "Go on.") == expected("Go on.", 7)
    assert settings.read().of("acme/other")["max_tokens"] == 3
    found = facts(run("doctor", "-m", checkpoint()))
    assert (found["Context length"], found["aliases.small"]) == ("512 tokens", '"tiny-llama"')
    assert found["models.small.max_tokens"] == "5" and "sesame" not in str(found)


WATCHED = """
import os, sys

def note(event, details):
    if event == "import" and details[0] == "mlx.core":
        limits = (os.environ.get(f"MLX_MAX_{unit}_PER_BUFFER") for unit in ("OPS", "MB"))
        print("limits", *limits, file=sys.stderr, flush=True)

sys.addaudithook(note)
from mlxrt.cli import main
main()
"""


@pytest.fixture
def limits(write, monkeypatch):
    write("max_ops_per_buffer = 100\nmax-mb-per-buffer = 200\ntemperature = 0\noverlap = true")
    monkeypatch.delenv("MLX_MAX_OPS_PER_BUFFER", raising=False)
    monkeypatch.setenv("MLX_MAX_MB_PER_BUFFER", "7")


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_buffer_limits_are_set_before_mlx_is_imported(limits, checkpoint, command):
    line = [sys.executable, "-c", WATCHED, command, "-m", checkpoint(), "--max-tokens", "1"]
    ended = subprocess.run(line, input="Hi", capture_output=True, text=True, check=True)
    assert re.findall("limits .*", ended.stderr)[0] == "limits 100 7"


def test_the_servers_worker_starts_with_the_buffer_limits(limits, checkpoint, home):
    line, log = [*REAL, "serve", "--port", "0", "-m", checkpoint()], home / "log"
    with log.open("w") as file, subprocess.Popen(line, stderr=file) as process:
        try:
            server = Server(process, log, None)
            with server.http:
                found = until(server.worker).environ()
        finally:
            process.terminate()
    assert (found["MLX_MAX_OPS_PER_BUFFER"], found["MLX_MAX_MB_PER_BUFFER"]) == ("100", "7")


def test_doctor_tells_which_limit_is_overruled(limits, run):
    found = facts(run("doctor"))
    assert (found["max_ops_per_buffer"], found["overlap"]) == ("100", "true")
    assert found["max_mb_per_buffer"] == "200, but MLX_MAX_MB_PER_BUFFER=7 wins"


def test_a_flag_that_repeats_its_default_still_wins():
    values = {"speculation": "off", "wire_memory": False}
    given = LoadFlags(speculation="auto", wire_memory=True)
    assert given.over(values) == given
    assert LoadFlags().over(values) == LoadFlags(**values)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_type_it(write, home, encoding):
    lines = [
        'version = "1"',
        'Temp = "0.5"',
        "top-k = 4.0",
        'cache-dir = "kv"',
        "[Serve]",
        'model = "é"',
    ]
    write("\r\n".join(lines), encoding)
    kept = settings.read()
    assert kept.defaults == {"temperature": 0.5, "top_k": 4, "cache_dir": home / "kv"}
    assert kept.serve == {"models": ["é"]}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("temprature = 1", "did you mean temperature?"),
        ("temperature = -1", "temperature must be"),
        ("temperature = true", "cannot be true"),
        ("temperature = 0,7", "line 1"),
        ("temp = 1\ntemperature = 1", "two spellings"),
        ("system = \u201cHi\u201d", "curly quotes"),
        ("seed\xa0= 1", "no-break spaces"),
        ("```toml\nseed = 1\n```", "Markdown fence"),
        ("{\\rtf1 seed = 1}", "not valid TOML"),
        ('memory_limit = "lots"', "is not a size"),
        ('dtype = "int4"', "float16"),
        ("[models.Qwen3-0.6B]\nseed = 1", "needs quotes"),
        ('[aliases]\ngpt-4.1 = "x"', "needs quotes"),
        (
            'aliases = {a = "m", b = "m"}\nmodels = {a.kv_bits = 4, B.kv_bits = 8}',
            "cannot differ in kv_bits",
        ),
        ("[serve]\ntemperature = 1", "above the first table"),
        ("port = 9000", "under [serve]"),
        ("[serve]\nport = 99999", "65535"),
        ('models = ["a"]', "must be a table"),
        ("max_ops_per_buffer = 0", "greater than or equal to 1"),
        ("[models.a]\nmax_mb_per_buffer = 100", "above the first table"),
        ("version = 2", "upgrade"),
    ],
)
def test_a_mistake_is_named_with_its_file(run, write, text, cause):
    write(text)
    result = run("generate", "Hi")
    assert result.code == 1 and cause in result.err and "settings.toml" in result.err


def test_every_way_in_gets_sound_sampling_unless_someone_chose(run, checkpoint, model):
    flags = ("-m", checkpoint(), "--seed", 1, "--max-tokens", 12)

    def expected(**sampling):
        return model.generate("Hi", seed=1, max_tokens=12, **sampling).text.rstrip()

    sound = expected(temperature=0.6, top_p=0.9, min_p=0.05)
    assert run("chat", *flags, stdin=b"Hi").out.rstrip() == sound == expected()
    assert run("generate", "Hi", *flags).out.rstrip() == sound
    assert (
        run("generate", "Hi", *flags, "--temp", 1).out.rstrip() == expected(temperature=1) != sound
    )
    shown = run("generate", "Hi", *flags, terminal=True).err
    assert "temperature 0.6 · top_p 0.9 · min_p 0.05" in shown
    batch = run("generate", "--batch", "-", *flags, stdin=b"Hi").out
    assert json.loads(batch)["text"].rstrip() == expected()


def test_a_file_with_a_key_is_kept_from_other_users(write):
    write('[serve]\napi_key = "sesame"')
    paths.settings_path().chmod(0o644)
    settings.read()
    assert paths.settings_path().stat().st_mode & 0o777 == 0o600
