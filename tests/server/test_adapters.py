"""Over HTTP, an adapter is a model name."""

from pathlib import Path

import mlx_lm
import pytest

from mlxrt.cli.options import LoadFlags
from mlxrt.errors import InvalidArgument
from tests.adapters import greedy, write_adapters
from tests.server.process import serve


def test_adapters_are_listed_and_chosen_by_name(checkpoint, tmp_path):
    folders, stock = write_adapters(base := checkpoint(), tmp_path)
    tokenizer, prompt = mlx_lm.load(str(base))[1], list(range(40, 50))
    with serve("--model", base, *(f"--adapter={n}={f}" for n, f in folders.items())) as server:

        def complete(model):
            body = {"model": model, "prompt": prompt, "max_tokens": 8, "temperature": 0}
            return server.http.post("/v1/completions", json=body)

        names = [str(base), "sql", "Poet"]
        assert [card["id"] for card in server.http.get("/v1/models").json()["data"]] == names
        assert [tag["name"] for tag in server.http.get("/api/tags").json()["models"]] == names
        for asked, name in ((str(base), None), ("sql", "sql"), ("poet:latest", "Poet")):
            reply = complete(asked).json()
            assert reply["model"] == (name or str(base))
            assert reply["choices"][0]["text"] == tokenizer.decode(greedy(stock[name], prompt))
        slip = complete("sqll")
        assert slip.status_code == 404 and "sql, Poet" in slip.text


def test_the_flag_takes_a_folder_or_names(tmp_path, monkeypatch):
    def keywords(*given):
        return LoadFlags(adapter=[*map(Path, given)]).keywords()

    monkeypatch.chdir(tmp_path)
    Path("lr=0.1").mkdir()
    assert keywords("lr=0.1")["adapter"] == Path("lr=0.1")
    assert keywords("a=x", "b=lr=0.1")["adapters"] == {"a": Path("x"), "b": Path("lr=0.1")}
    for given, cause in ((("a=x", "a=y"), "two adapters"), (("a=x", "y"), "name each")):
        with pytest.raises(InvalidArgument, match=cause):
            keywords(*given)
