"""The programs in examples/ run, and the beam search is that of transformers."""

import json
import re
import runpy

import pytest

import mlxrt
from tests.loading import recorded
from tests.manual import ROOT

PRINTED = {
    "beam_search": r"(\s*-\d+\.\d\d [A-Z][a-z]+ \d\d?, \d{4}\n){4}",
    "best_of_n": r".*\w+ \w+ \w+.*",
    "guidance": r".*\w+ \w+ \w+.*",
    "rag": r".*Source: Parking permits.*",
    "tool_agent": r".*tool: (snow|sunny).*assistant: .+",
}


@pytest.mark.parametrize("file", sorted(ROOT.glob("examples/*.py")), ids=lambda file: file.stem)
def test_it_is_short_and_public_and_runs(file, capsys):
    source = file.read_text()
    assert len(source.splitlines()) < 50
    assert not re.search(r"\._|from mlxrt", source)
    runpy.run_path(str(file), run_name="__main__")
    assert re.fullmatch(PRINTED[file.stem], capsys.readouterr().out, re.DOTALL)


def test_the_beams_are_those_of_transformers(tmp_path):
    beam_search = runpy.run_path(str(ROOT / "examples/beam_search.py"))["beam_search"]
    with mlxrt.load(recorded.write_checkpoint(tmp_path, recorded.read()["llama/saved"])) as model:
        beams = beam_search(model, recorded.TOKENS[:12], width=4, max_tokens=10)
    assert [tokens for _, tokens in beams] == json.loads(recorded.BEAMS.read_text())
