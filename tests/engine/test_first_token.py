"""How much of a long prompt is computed again: after an edit, a user's turn and a restart."""

import shutil
import threading

import numpy as np
import pytest

import mlxrt
from mlxrt.kv.disk.prefixes import DiskPrefixes
from mlxrt.runtime import warming
from mlxrt.runtime.warming import after_a_pause
from tests.engine.support import around_passes, engine_of, greedy, ids, settled, solo
from tests.polling import until

# As Qwen3.5's: thoughts are kept only since the user last spoke.
TEMPLATE = """\
{%- set last = namespace(user=0) -%}
{%- for m in messages -%}
{%- if m.role == 'user' and m.content[:7] != 'Result:' %}{% set last.user = loop.index %}{% endif %}
{%- endfor -%}
{%- for m in messages -%}
{{ '<|im_start|>' + m.role + '\\n' }}
{%- if m.role == 'assistant' and loop.index > last.user -%}
{{ '<think>\\n' + (m.reasoning_content or '') + '\\n</think>\\n\\n' }}
{%- endif -%}
{{ m.content + '<|im_end|>\\n' }}
{%- endfor -%}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif -%}
"""
LOOP = [{"role": "user", "content": "Fix the bug."}]
for step in range(6):
    LOOP.append({"role": "assistant", "content": "Look.", "reasoning_content": f"Step {step}."})
    LOOP.append({"role": "user", "content": "Result:" + f" line {step} of the file," * 8})


@pytest.fixture
def thinker(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(warming, "after_a_pause", after_a_pause)
    monkeypatch.setattr(warming, "PAUSE_SECONDS", 0.01)
    folder = shutil.copytree(checkpoint("qwen3_5"), tmp_path / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def test_an_edit_costs_little_more_than_what_follows_it(checkpoint):
    length = 6000
    prompt = ids(0, length)
    folder = checkpoint("lfm2", max_position_embeddings=32_768)
    with mlxrt.load(folder, prefill_chunk=256) as model:
        model.generate(prompt, max_tokens=1)
        settled(model)
        [entry] = engine_of(model).prefix_cache._entries.finished
        places = np.random.default_rng(0).integers(0, length, 10).tolist()
        assert np.mean([at - entry.cache.reusable(at) for at in places]) <= 0.15 * length

        edited = [*prompt[:2000], 7]
        reply = model.generate(edited, **greedy(3))
        assert reply.usage.cached_tokens > 1200
        assert reply.tokens == solo(folder, edited, 3)

        def evict_a_byte(engine):
            engine.budget.evict(engine.budget.free + 1)

        held = len(engine_of(model).prefix_cache)
        assert len(entry.cache.snapshots) > 4
        model._backend.call(evict_a_byte)
        assert (len(entry.cache.snapshots), len(engine_of(model).prefix_cache)) == (4, held)


def test_the_next_turn_is_read_during_the_pause(thinker):
    with mlxrt.load(thinker) as model:
        first = model.generate(LOOP, **greedy(4))
        until(lambda: len(engine_of(model).prefix_cache) == 2)
        assert settled(model).prompt_tokens == first.usage.prompt_tokens
        turn = [*LOOP, first.message, {"role": "user", "content": "Thanks."}]
        second = model.generate(turn, priority="batch", **greedy(4))
    assert second.usage.cached_tokens > 0.9 * second.usage.prompt_tokens
    with mlxrt.load(thinker) as model:
        assert model.generate(turn, **greedy(4)).tokens == second.tokens


@pytest.mark.parametrize("is_retried", [False, True])
def test_the_next_request_leaves_one_copy_of_a_warmed_conversation(
    thinker, monkeypatch, is_retried
):
    with mlxrt.load(thinker) as model:
        first = model.generate(LOOP, **greedy(4))
        until(lambda: len(engine_of(model).prefix_cache) == 2)
        monkeypatch.setattr(warming, "after_a_pause", lambda *arguments: None)
        more = [] if is_retried else [first.message, {"role": "user", "content": "Thanks."}]
        usage = model.generate([*LOOP, *more], **greedy(4)).usage
        assert usage.cached_tokens > 0.9 * usage.prompt_tokens
        assert settled(model).prefix_bytes and len(engine_of(model).prefix_cache) == 1


def test_a_request_waits_for_at_most_one_chunk_of_warming(thinker, monkeypatch):
    with mlxrt.load(thinker, prefill_chunk=64) as model:
        streams, chunks = [], []

        def interrupt(run, segments, *rest):
            if engine_of(model)._warming:
                chunks.append(len(segments))
                if not streams:
                    streams.append(None)
                    sender = threading.Thread(target=send)
                    sender.start()
                    sender.join()
            return run(segments, *rest)

        def send():
            streams[0] = model.stream([5, 6], **greedy(2))

        around_passes(model, monkeypatch, interrupt)
        model.generate(LOOP, **greedy(4))
        until(lambda: streams and streams[0])
        assert len(streams[0].result().tokens) == 2
    assert chunks == [1]


def test_nothing_is_warmed_at_the_price_of_the_present_turn(thinker, monkeypatch):
    with mlxrt.load(thinker) as model:
        engine = engine_of(model)
        tried = threading.Event()

        def with_memory_full(spec, warm=engine.warm):
            with engine.budget.loading(engine.budget.free):
                warm(spec)
            tried.set()

        monkeypatch.setattr(engine, "warm", with_memory_full)
        model.generate(LOOP, **greedy(4))
        assert tried.wait(20)
        assert settled(model).running == 0 and len(engine.prefix_cache) == 1


def test_a_growing_conversation_writes_at_most_twice_its_size(checkpoint, tmp_path, monkeypatch):
    written = []

    def counting(self, keys, cache, write=DiskPrefixes.write):
        written.append(len(keys))
        return write(self, keys, cache)

    def rest(engine):
        engine.rest()
        for entry in list(engine.prefix_cache._files.writes):
            engine.prefix_cache._files.finish(entry)

    monkeypatch.setattr(DiskPrefixes, "write", counting)
    prompt = ids(0, 1500)
    with mlxrt.load(checkpoint(), cache_dir=tmp_path) as model:
        model.generate(ids(1, 300), max_tokens=1, priority="batch")
        for length in range(50, 1501, 50):
            model.generate(prompt[:length], max_tokens=1)
            model._backend.call(rest)  # a pause after every turn
    assert written[0] == 50 and written[-1] == 1500 and 300 not in written
    assert sum(written) <= 2 * 1500
