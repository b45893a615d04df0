"""`mlxrt generate --batch`."""

import json

import pytest

from mlxrt.system.text_files import open_text
from mlxrt.tables import batch, row_requests, rows

PROMPTS = ["Hello", "Où est le café?", "one\u2028line"]


@pytest.fixture
def answer(run, checkpoint, tmp_path):
    def answer(content, *flags, name="batch.jsonl"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        greedy = ("--temp", 0, "--max-tokens", 4)
        result = run("generate", "-m", checkpoint(), "--batch", tmp_path / name, *greedy, *flags)
        result.records = {r["line"]: r for r in map(json.loads, result.out.split("\n")[:-1])}
        return result

    return answer


def solo(model, prompt, **options):
    return model.generate(prompt, **{"temperature": 0, "max_tokens": 4} | options).text


def test_plain_prompts_keep_their_line_numbers(answer, model):
    result = answer("\n \n".join(PROMPTS), name="prompts.txt")
    assert result.code == 0
    texts = {number: record["text"] for number, record in result.records.items()}
    assert texts == {2 * index + 1: solo(model, prompt) for index, prompt in enumerate(PROMPTS)}


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_files_as_people_save_them(tmp_path, encoding, newline):
    lines = [PROMPTS[0], "\ufeff" + json.dumps({"prompt": PROMPTS[1]}), PROMPTS[2] + " ", "", ""]
    (tmp_path / "batch").write_bytes(newline.join(lines).encode(encoding))
    with open_text(path := tmp_path / "batch") as file:
        read = [(row.line, row.fields["prompt"]) for row in rows.RowFile(file, path)]
    assert read == list(enumerate(PROMPTS, 1))


def test_a_lines_own_options_win_and_results_come_as_they_finish(answer, model):
    system, user = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}
    lines = [
        {"prompt": "Hi", "max_tokens": 200.0, "regex": "[a-z]{2000}", "id": "slow"},
        {"messages": [system, user], "choices": ["y"], "logprobs": 1},
        {"prompt": "Hi", "regex": None},
    ]
    flags = ("--system", "Be brief.", "--regex", "[0-9]")
    records = answer("\n".join(map(json.dumps, lines)), *flags).records
    assert list(records)[-1] == 1
    assert (records[1]["id"], records[1]["usage"]["completion_tokens"]) == ("slow", 200)
    assert records[1]["text"] == solo(model, [system, user], max_tokens=200, regex="[a-z]{2000}")
    assert (records[2]["text"], records[2]["logprobs"][0]["bytes"]) == ("y", [ord("y")])
    assert records[3]["text"] == solo(model, [system, user], regex="[0-9]")


def test_bad_lines_are_reported_and_the_rest_run(answer, model):
    bad = {
        b'{"prompt": "cut': "not valid JSON",
        b"plain text": "not valid JSON",
        b"[1]": "JSON object",
        b'{"a":' * 100_000: "not valid JSON",
        b'{"text": "Hi"}': '"prompt" or "messages"',
        b'{"prompt": "caf\xe9"}': "save it as UTF-8",
        b'{"prompt": 7}': "prompt",
        b'{"messages": [{"role": "user", "content": 7}]}': "content",
        b'{"prompt": "Hi", "temprature": 1}': "temprature",
        b'{"prompt": "Hi", "temp": 1}': "temperature",
        b'{"prompt": "Hi", "max_tokens": "4"}': "max_tokens",
        b'{"prompt": "Hi", "sampling": {}}': "sampling",
        b'{"prompt": "Hi", "images": 7}': "images",
        b'{"prompt": "%s"}' % (b"long " * 9000): "too long",
    }
    result = answer(b"\n".join([*bad, b'{"prompt": "Hello"}']))
    assert result.code == 1
    for number, cause in enumerate(bad.values(), 1):
        assert cause in result.records[number]["error"]
        assert f"mlxrt: line {number}: " in result.err
    assert result.records[len(bad) + 1]["text"] == solo(model, "Hello")


def test_a_file_without_prompts_is_refused(answer):
    assert "holds no prompts" in answer("\r\n\r\n").err


def test_lines_run_together_up_to_a_bound(model, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(row_requests, "IN_FLIGHT", 3)
    (tmp_path / "lines").write_text("".join(f"Prompt {number}\n" for number in range(9)))
    options = {"raw": False, "max_tokens": 20, "temperature": 0, "speculation": "off"}
    before = model.stats().steps
    with batch.open_batch(tmp_path / "lines", None, None) as lines:
        assert lines.run(model._backend, None, options, None) == 0
    assert capsys.readouterr().out.count("\n") == 9
    assert max(step.decode_rows for step in model.stats().recent if step.index > before) == 3


def test_what_json_cannot_spell(run, checkpoint, model):
    [token] = model.encode("a")
    biased = json.dumps({"prompt": "Hi", "logit_bias": {token: 100}})
    lines = f'{biased}\n{{"prompt": "Hi", "id": NaN}}'.encode()
    result = run("generate", "-m", checkpoint(), "--batch", "-", "--max-tokens", 3, stdin=lines)
    records = {each["line"]: each for each in map(json.loads, result.out.splitlines())}
    assert records[1]["text"] == "aaa"
    assert "id is nan" in records[2]["error"] and "NaN" not in result.out
