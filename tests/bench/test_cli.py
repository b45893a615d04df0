"""`mlxrt bench` and its chart, as a user runs them."""

import json
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest

from mlxrt.bench import rig, workloads
from mlxrt.bench.workloads import WORKLOADS, select
from mlxrt.cli import main
from tests.server.process import serve

ROOT = Path(__file__).parents[2]
SAVED = ROOT / "tests/fixtures/bench-v1.json"


@pytest.fixture
def bench(capsys):
    def run(*flags):
        with pytest.raises(SystemExit) as ended:
            main(["bench", *map(str, flags)])
        return ended.value.code, *capsys.readouterr()

    return run


def chart(text, *files):
    command = [sys.executable, ROOT / "tools/chart.py", "-", *files]
    return subprocess.run(command, input=text, capture_output=True, text=True)


def test_json_has_the_setting_and_every_sample(bench, folder):
    code, out, err = bench("-m", folder, "--only", "step-1", "--runs", 2, "--json")
    report, saved = json.loads(out), json.loads(SAVED.read_text())
    assert code == 0 and "run 2 of 2" in err
    assert report.pop("tier").startswith("routed: ")
    assert report.keys() == saved.keys() and report["machine"].keys() == saved["machine"].keys()
    assert (report["format"], report["model"], report["failures"]) == (1, folder, {})
    ops, python = report["results"]
    assert ops.keys() == saved["results"][0].keys()
    assert len(python["subject_samples"]) == len(python["baseline_samples"]) == 2
    assert ops["spread"] == [ops["baseline_samples"][0] / ops["subject_samples"][0]] * 2


def test_a_full_run_checks_first_and_writes_a_report_to_share(bench, folder, tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    few = {"long": WORKLOADS["long"], "stream": replace(WORKLOADS["stream"], jobs=interrupt)}
    monkeypatch.setattr(workloads, "WORKLOADS", few)
    monkeypatch.setattr(rig, "_LONG_CONTEXTS", (100,))
    monkeypatch.chdir(tmp_path)
    code, out, err = bench("-m", folder, "--runs", 2)
    (file,) = tmp_path.iterdir()
    assert code == 130 and file.name in err and "Skipped stream, settings: interrupted" in out
    report = json.loads(text := file.read_text())
    assert report["model"] == "tiny-llama" and str(Path(folder).parent) not in text
    assert [case["result"] for case in report["check"]] == ["passed"] * 6
    samples = {row["figure"]: len(row["baseline_samples"]) for row in report["results"]}
    assert samples == {"first token, cold": 1, "first token": 2, "decode": 2}
    assert report.keys() - json.loads(SAVED.read_text()).keys() == {"tier", "check", "skipped"}
    assert chart(text).returncode == 0


def test_no_workload_starts_once_the_time_is_up(bench, folder):
    code, out, _ = bench("-m", folder, "--only", "stream,rows-8,settings", "--minutes", 0)
    assert code == 0 and "Skipped stream, rows-8, settings: out of time" in out


def test_a_failed_workload_leaves_the_others_in_the_table(bench, checkpoint):
    short = checkpoint(max_position_embeddings=512)
    code, out, err = bench("-m", short, "--only", "prefill,step-1", "--runs", 1)
    assert code == 1 and "mlxrt: prefill failed" in err
    assert [line.split()[0] for line in out.splitlines()[3:]] == ["WORKLOAD", "step-1", "step-1"]


def test_peer_is_a_server_that_the_user_started(bench, folder):
    with serve("--model", folder) as server:
        url = f"{server.url}/v1/"
        code, out, err = bench(
            "-m", folder, "--peer", url, "--only", "server", "--runs", 1, "--json"
        )
        assert code == 0, err
        assert server.stats()["completion_tokens"] == 2 * 8 * 32
    assert [row["baseline"] for row in json.loads(out)["results"]] == [url]


def test_a_peer_that_is_not_there(bench, folder):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        code, out, err = bench("-m", folder, "--peer", url)
    assert (code, out) == (1, "") and f"cannot use the server at {url}" in err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--only", "fast"], "no workload is called 'fast'"),
        (["--only", "draft-model"], "need each other"),
        (["--only", "stream", "--draft-model", "x"], "need each other"),
        (["--only", "stream", "--peer", "x"], "--peer goes only with server, server-seeded,"),
        (["--only", "stream", "--gguf", "x"], "--gguf goes only with server, server-seeded,"),
        (["--gguf", "absent.gguf"], "absent.gguf"),
        (["--gguf", __file__], "is not a GGUF file"),
        (["--peer", "llama-server"], "write a URL like"),
    ],
)
def test_bad_flags_are_refused(bench, folder, flags, words):
    code, out, err = bench("-m", folder, *flags)
    assert (code, out) == (1, "") and words in err


def test_the_list_and_what_runs_by_default(bench):
    assert [line.split()[0] for line in bench("--list")[1].splitlines()] == list(WORKLOADS)

    def chosen(draft_model=False, peer=False, gguf=False):
        return {each.name for each in select([], draft_model=draft_model, peer=peer, gguf=gguf)}

    assert WORKLOADS.keys() - chosen() == {"growth", "draft-model"}
    assert chosen(draft_model=True) - chosen() == {"draft-model"}
    assert chosen(peer=True) == {"server", "server-seeded"}
    assert chosen(gguf=True) == {"agents", *(name for name in WORKLOADS if "server" in name)}


def test_the_chart_draws_ratios_on_a_log_scale():
    report = json.loads(SAVED.read_text())
    row = report["results"][0] | {"baseline": "<b> & co"}
    report["results"] = [row | {"ratio": ratio, "spread": [0.4, 5]} for ratio in (2, 4, 0.5)]
    svg = ElementTree.fromstring(chart(json.dumps(report)).stdout)
    twice, four_times, half = (
        (float(bar.get("x")), float(bar.get("width"))) for bar in svg.findall("{*}rect")[1:]
    )
    assert four_times == (twice[0], 2 * twice[1])
    assert half == (twice[0] - twice[1], twice[1])
    assert "<b> & co" in "".join(svg.itertext())


def test_the_chart_joins_reports_of_one_model_only():
    report = json.loads(SAVED.read_text())
    svg = ElementTree.fromstring(chart(json.dumps(report), SAVED).stdout)
    assert len(svg.findall("{*}rect")[1:]) == 2 * len(report["results"])
    refused = chart(json.dumps(report | {"model": "another"}), SAVED)
    assert refused.returncode == 2 and "one model on one device" in refused.stderr


@pytest.mark.parametrize("text", ["", "[]", '{"format": 2}', '{"format": 1, "results": []}'])
def test_the_chart_refuses_other_files(text):
    result = chart(text)
    assert (result.returncode, result.stdout) == (2, "") and "not a report" in result.stderr
