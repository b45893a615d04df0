import shutil
import stat

import pytest

from mlxrt.kv.disk.folder import SUFFIX
from tests.engine.support import (
    KINDS,
    around_passes,
    engine_of,
    greedy,
    held_engine,
    ids,
    settled,
    solo,
)
from tests.polling import until

every_kind = pytest.mark.parametrize("architecture", KINDS)


def prefilled_tokens(model):
    return sum(step.prefill_tokens for step in settled(model).recent)


@every_kind
def test_cold_requests_with_one_system_prompt_prefill_it_once(load, checkpoint, architecture):
    folder = checkpoint(architecture)
    model = load(folder, prefill_chunk=64)
    prompts = [[*ids(0, 200), 3 + seed, *ids(seed, 4 + 9 * seed)] for seed in range(8)]
    replies = model.generate_many(prompts, **greedy(5))
    assert [reply.tokens for reply in replies] == [solo(folder, prompt, 5) for prompt in prompts]
    assert sorted(reply.usage.cached_tokens for reply in replies) == [0] + [200] * 7
    assert prefilled_tokens(model) == sum(map(len, prompts)) - 7 * 200


@every_kind
def test_the_same_request_twice_is_a_hit(load, checkpoint, architecture):
    model = load(checkpoint(architecture))
    first, second = (model.generate(ids(1, 90), **greedy(60)) for _ in range(2))
    assert (first.usage.cached_tokens, second.usage.cached_tokens) == (0, 89)
    assert first.tokens == second.tokens
    assert prefilled_tokens(model) == 91


@every_kind
def test_a_shared_prefix_is_reused_by_the_third_request(load, checkpoint, architecture):
    folder = checkpoint(architecture)
    model = load(folder)
    for seed in range(3):
        prompt = [*ids(9, 100), 3 + seed, *ids(seed, 60)]
        reply = model.generate(prompt, **greedy(6))
        assert reply.tokens == solo(folder, prompt, 6)
    assert reply.usage.cached_tokens == 100


@every_kind
def test_choices_share_one_prefill(load, checkpoint, architecture):
    model = load(checkpoint(architecture))
    streams = model.stream_choices(ids(1, 12), 4, max_tokens=10, seed=1, temperature=3)
    replies = [stream.result() for stream in streams]
    assert len({tuple(reply.tokens) for reply in replies}) == 4
    assert prefilled_tokens(model) == 12 + 3


@every_kind
def test_dropped_thinking_costs_only_the_last_reply(load, checkpoint, architecture):
    model = load(checkpoint(architecture))
    history, previous = [{"role": "system", "content": "the sun " * 40}], 0
    for turn in range(3):
        history.append({"role": "user", "content": f"what is day {turn}"})
        reply = model.generate(history, **greedy(50))
        assert reply.usage.cached_tokens >= previous - 1
        previous = reply.usage.prompt_tokens
        history.append({"role": "assistant", "content": "an answer without its thinking"})


@every_kind
def test_title_requests_do_not_cost_a_long_chat_its_cache(load, checkpoint, architecture):
    model = load(checkpoint(architecture))
    reply = model.generate(ids(1, 600), **greedy(10))
    for seed in range(3):
        model.generate(ids(1, 5) + ids(20 + seed, 15), **greedy(4))
    assert model.generate(ids(1, 600) + reply.tokens + [7], **greedy(1)).usage.cached_tokens == 609


def test_a_finished_conversation_is_moved_not_copied(model):
    reply = model.generate(ids(1, 600), **greedy(4))
    held = settled(model).prefix_bytes
    model.generate(ids(1, 600) + reply.tokens + [7], **greedy(4))
    assert settled(model).prefix_bytes == held


def test_the_least_recently_used_prefix_goes_first(load, checkpoint):
    size = engine_of(load(checkpoint())).store.bytes_for(100)
    model = load(checkpoint(), prefix_cache_limit=2 * size)

    def cached(first):
        return model.generate([first, *ids(first, 99)], **greedy(1)).usage.cached_tokens

    assert [cached(first) for first in (5, 6, 5, 7, 5, 6)] == [0, 0, 99, 0, 99, 0]
    assert settled(model).prefix_bytes <= 2 * size


@every_kind
def test_cancelled_work_keeps_its_finished_chunks(load, checkpoint, architecture, monkeypatch):
    folder = checkpoint(architecture)
    model = load(folder, prefill_chunk=50)

    def cancel_in_third_pass(run, segments, *rest):
        if segments[0].cache.length == 100:
            stream.close()
        return run(segments, *rest)

    around_passes(model, monkeypatch, cancel_in_third_pass)
    with held_engine():
        stream = model.stream(ids(1, 400), **greedy(5))
    assert stream.result().finish_reason == "cancelled"
    reply = model.generate(ids(1, 400), **greedy(5))
    assert (reply.usage.cached_tokens, reply.tokens) == (150, solo(folder, ids(1, 400), 5))


def test_followers_outlive_a_cancelled_leader(load, checkpoint, monkeypatch):
    model = load(checkpoint(), prefill_chunk=50)
    around_passes(model, monkeypatch, lambda run, *rest: streams[0].close() or run(*rest))
    prompts = [[*ids(1, 200), 5 + index] for index in range(3)]
    with held_engine():
        streams = [model.stream(prompt, **greedy(3)) for prompt in prompts]
    for stream, prompt in zip(streams[1:], prompts[1:], strict=True):
        assert stream.result().tokens == solo(checkpoint(), prompt, 3)
    assert prefilled_tokens(model) == 202


def test_prompt_logprobs_bypass_the_cache(model):
    model.generate(ids(1, 40), **greedy(1))
    reply = model.generate(ids(1, 40), max_tokens=0, prompt_logprobs=True)
    assert (reply.usage.cached_tokens, len(reply.prompt_logprobs), reply.tokens) == (0, 40, [])


def run_once(load, folder, prompt=None, **options):
    with load(folder, **options) as model:
        return model.generate(prompt or ids(1, 90), **greedy(6))


@every_kind
def test_prefixes_on_disk_outlive_a_restart(load, checkpoint, architecture, tmp_path):
    folder, cache = checkpoint(architecture, dtype="bfloat16"), tmp_path / "cache"
    first, second = (run_once(load, folder, cache_dir=cache, dtype="bfloat16") for _ in range(2))
    assert (first.usage.cached_tokens, second.usage.cached_tokens) == (0, 89)
    assert first.tokens == second.tokens
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (cache, *cache.iterdir())]
    assert modes == [0o700, 0o600]


def test_the_key_covers_weights_dtype_and_kv_format(load, checkpoint, tmp_path):
    run_once(load, checkpoint(), cache_dir=tmp_path)
    for folder, options in [
        (checkpoint(seed=1), {}),
        (checkpoint(), {"dtype": "bfloat16"}),
        (checkpoint(), {"kv_bits": 8}),
    ]:
        assert run_once(load, folder, cache_dir=tmp_path, **options).usage.cached_tokens == 0


@pytest.mark.parametrize("damage", ["flipped", "cut", "empty", "foreign"])
def test_a_damaged_or_foreign_file_is_a_miss(load, checkpoint, tmp_path, damage):
    first = run_once(load, checkpoint(), cache_dir=tmp_path / "cache")
    [path] = (tmp_path / "cache").iterdir()
    data = path.read_bytes()
    if damage == "foreign":
        run_once(load, checkpoint(seed=1), cache_dir=tmp_path / "other")
        shutil.copy(next((tmp_path / "other").iterdir()), path)
    else:
        middle = len(data) // 2
        flipped = data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]
        path.write_bytes({"flipped": flipped, "cut": data[:middle], "empty": b""}[damage])
    second = run_once(load, checkpoint(), cache_dir=tmp_path / "cache")
    assert (second.usage.cached_tokens, second.tokens) == (0, first.tokens)


def test_the_folder_stays_within_its_limit_and_keeps_other_files(load, checkpoint, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    run_once(load, checkpoint(), cache_dir=tmp_path)
    limit = next(tmp_path.glob(f"*{SUFFIX}")).stat().st_size * 5 // 2
    for seed in range(2, 6):
        run_once(load, checkpoint(), ids(seed, 90), cache_dir=tmp_path, cache_dir_limit=limit)
    assert len(list(tmp_path.glob(f"*{SUFFIX}"))) == 2
    assert run_once(load, checkpoint(), ids(5, 90), cache_dir=tmp_path).usage.cached_tokens == 89
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_prefix_that_was_trimmed_from_the_folder_is_written_again(load, checkpoint, tmp_path):
    run_once(load, checkpoint(), cache_dir=tmp_path)
    model = load(checkpoint(), cache_dir=tmp_path)
    assert model.generate(ids(1, 90), **greedy(1)).usage.cached_tokens == 89
    next(tmp_path.glob(f"*{SUFFIX}")).unlink()  # as another model's write may
    model.generate(ids(2, 90), **greedy(1))
    until(lambda: list(tmp_path.glob(f"*{SUFFIX}")))
    model.close()
    assert run_once(load, checkpoint(), cache_dir=tmp_path).usage.cached_tokens == 89


@every_kind
def test_rewritten_replies_leave_one_copy_of_the_conversation(load, checkpoint, architecture):
    model, history = load(checkpoint(architecture)), []
    for turn in range(12):
        history.append({"role": "user", "content": f"what is day {turn}"})
        reply = model.generate(history, **greedy(20))
        history.append({"role": "assistant", "content": "an answer without its thinking"})
    assert settled(model).prefix_bytes
    [kept] = engine_of(model).prefix_cache._entries.finished
    assert len(kept.tokens) == reply.usage.prompt_tokens + 19
