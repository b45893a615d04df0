"""Prefill progress comes in chunks of its own, and only to those who ask."""

import io
import sys

from mlxrt.cli.reply import PlainWriter, show
from mlxrt.system.terminal import printable
from tests.cli.support import Screen
from tests.engine.support import greedy, ids


def test_progress_counts_from_the_cached_prefix_to_the_end(load, checkpoint):
    model, prompt = load(checkpoint(), prefill_chunk=64), ids(1, 300)
    model.generate(prompt[:100] + ids(2, 1), **greedy(1))
    chunks = list(model.stream(prompt, return_progress=True, **greedy(3)))
    reports = [chunk.progress for chunk in chunks[:-4]]
    assert [each.processed for each in reports] == [100, 164, 228, 292, 300]
    assert {(each.total, each.cached) for each in reports} == {(300, 100)}
    assert 0 == reports[0].seconds < reports[1].seconds < reports[-1].seconds
    plain = list(model.stream(prompt, **greedy(3)))
    assert [(each.tokens, each.progress) for each in plain] == [
        (c.tokens, None) for c in chunks[-4:]
    ]


def test_the_terminals_bar_is_for_long_prompts_and_leaves_no_trace(load, checkpoint, monkeypatch):
    model = load(checkpoint(), prefill_chunk=200)
    monkeypatch.setattr(sys, "stderr", terminal := io.StringIO())
    terminal.isatty = lambda: True
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    for length in (100, 400):
        assert "Reading" not in terminal.getvalue()
        stream = model.stream(ids(length, length), return_progress=True, **greedy(2))
        reply = show(stream, PlainWriter(terminal))
    assert "200/400 tokens" in terminal.getvalue()
    screen = Screen(80, 5)
    screen.feed(terminal.getvalue().replace("\n", "\r\n"))
    assert screen.lines()[1:] == [printable(reply.text).rstrip()]
