"""Sequences with a long prefix in common hold it once."""

import gc
import random
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import make_prompt_cache, trim_prompt_cache

import mlxrt
from mlxrt.forward.attention import attend, products
from mlxrt.memory import sharing
from tests.engine.support import (
    GREEDY,
    around_passes,
    engine_of,
    greedy,
    ids,
    settled,
    solo,
    stock,
    stock_logits,
)

WIDE = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 256}
SYSTEM = ids(0, 600)


@pytest.fixture
def short_prefixes(monkeypatch):
    monkeypatch.setattr(sharing, "SHORTEST", 64)
    monkeypatch.setattr(sharing, "BLOCK", 8)


def with_room(load, folder, room, **options):
    """A model whose budget leaves `room(ledger)` bytes for everything but its weights."""
    with load(folder, **options) as roomy:
        limit = roomy.info.weight_bytes + room(engine_of(roomy).ledger)
    return load(folder, memory_limit=limit, **options)


def assert_greedy(folder, prompt, reply):
    """Cheaper than `solo`: one stock pass, which must choose each token of the reply."""
    logits = stock(folder)(mx.array([prompt + reply.tokens[:-1]]))[0, len(prompt) - 1 :]
    assert reply.tokens == logits.argmax(axis=1).tolist()


def watch_sharing(model, monkeypatch):
    """For each pass, how many tokens each of its rows shares."""
    passes = []

    def note(run, segments, *rest):
        passes.append([segment.cache.prefix.length for segment in segments])
        return run(segments, *rest)

    around_passes(model, monkeypatch, note)
    return passes


def decode(model, sessions):
    return model.decode([mlxrt.DecodeInput(s, s.pending.token, GREEDY) for s in sessions])


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
def test_six_branches_decode_together_in_room_for_four_copies(
    load, checkpoint, monkeypatch, architecture
):
    folder, prefix = checkpoint(architecture, **WIDE), ids(0, 3000)
    tails, expected = [ids(n, 5 + 9 * n) for n in range(1, 7)], []
    cache = make_prompt_cache(module := stock(folder))
    module(mx.array([prefix]), cache=cache)
    for tail in tails:
        steps = generate_step(mx.array(tail), module, max_tokens=30, prompt_cache=cache)
        expected.append([token for token, _ in steps])
        trim_prompt_cache(cache, cache[0].offset - 3000)
    del cache, steps
    model, held = with_room(load, folder, lambda ledger: 4 * ledger.sequence_bytes(3000)), []
    gc.collect()
    mx.synchronize()
    floor = mx.get_active_memory()

    def measure(run, segments, *rest):
        mx.synchronize()
        if [segment.length for segment in segments] == [1] * 6:
            held.append(max(mx.get_active_memory() - floor, engine_of(model).ledger.kv))
        return run(segments, *rest)

    around_passes(model, monkeypatch, measure)
    mx.reset_peak_memory()
    replies = model.generate_many([prefix + tail for tail in tails], **greedy(30))
    assert [reply.tokens for reply in replies] == expected
    assert len(held) >= 15
    assert max(held) <= 1.6 * 3000 * model.info.kv_bytes_per_token
    assert mx.get_peak_memory() - floor <= model.stats().memory_limit - model.info.weight_bytes


@pytest.mark.usefixtures("short_prefixes")
def test_an_idle_fork_costs_no_kv_and_a_lone_session_gets_its_own(model, checkpoint, monkeypatch):
    parent, store = model.session(), engine_of(model).store
    model.prefill({parent: SYSTEM})
    before = store.nbytes
    forks = [parent.fork() for _ in range(20)]
    assert store.nbytes <= before
    passes = watch_sharing(model, monkeypatch)
    decode(model, forks[:3])
    tokens = [decode(model, [parent])[0] for _ in range(20)]
    assert (passes[0], passes[1], passes[-1]) == ([600] * 3, [600], [0])
    assert tokens == solo(checkpoint(), SYSTEM, 20)


@pytest.mark.usefixtures("short_prefixes")
@pytest.mark.parametrize("architecture", ["llama", "gemma3_text"])
def test_cached_conversations_hold_their_system_prompt_once_and_run_alone_on_a_copy(
    load, checkpoint, monkeypatch, architecture
):
    model = load(folder := checkpoint(architecture))
    passes, prompts = watch_sharing(model, monkeypatch), [SYSTEM + ids(n, 40) for n in range(1, 6)]
    for _ in range(2):
        for prompt in prompts:
            reply = model.generate(prompt, **greedy(4))
            assert_greedy(folder, prompt, reply)
            prompt += reply.tokens + ids(9, 5)
    assert reply.usage.cached_tokens > 640
    assert {length for rows in passes for length in rows} == {0}
    store, stats = engine_of(model).store, settled(model)
    assert store.shared_bytes == store.layout.shared_bytes(600)
    assert (stats.kv_bytes, stats.prefix_bytes) == (0, pytest.approx(store.nbytes, rel=0.2))
    assert stats.prefix_bytes < 0.6 * 5 * store.bytes_for(650)


@pytest.mark.usefixtures("short_prefixes")
def test_a_group_shares_for_as_long_as_it_runs_together(model, checkpoint, monkeypatch):
    passes = watch_sharing(model, monkeypatch)
    prompts = [SYSTEM + ids(n, 9) for n in range(3)]
    replies = model.generate_many(prompts, **greedy(60))
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_greedy(checkpoint(), prompt, reply)
    assert {tuple(rows) for rows in passes if len(rows) == 3} == {(600, 600, 600)}


@pytest.mark.usefixtures("short_prefixes")
@pytest.mark.parametrize(
    ("architecture", "options"), [("deepseek_v3", {}), ("llama", {"share_prefixes": False})]
)
def test_a_model_that_does_not_share_copies(load, checkpoint, architecture, options):
    model = load(folder := checkpoint(architecture), **options)
    prompts = [SYSTEM[:200] + ids(n, 9) for n in range(2)]
    replies = model.generate_many(prompts, **greedy(3))
    assert [reply.tokens for reply in replies] == [solo(folder, p, 3) for p in prompts]
    assert (model.info.shares_prefixes, engine_of(model).store.shared_bytes) == (False, 0)


@pytest.mark.usefixtures("short_prefixes")
@pytest.mark.parametrize("cause", ["fault", "memory"])
def test_branches_that_lose_their_kv_resume_with_the_same_tokens(
    load, checkpoint, monkeypatch, cause
):
    def room(ledger):
        return ledger.sequence_bytes(1024) + ledger.step_bytes(19, 3, [700])

    def fail_once(run, segments, *rest):
        if cause == "fault" and segments[0].cache.length == 620 and not model.stats().faults:
            assert segments[0].cache.prefix.length
            raise RuntimeError("injected")
        return run(segments, *rest)

    model = with_room(load, folder := checkpoint(), room)
    around_passes(model, monkeypatch, fail_once)
    prompts = [SYSTEM + ids(n, 9) for n in range(3)]
    replies = model.generate_many(prompts, **greedy(30 if cause == "fault" else 130))
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_greedy(folder, prompt, reply)
    stats = settled(model)
    assert (stats.faults if cause == "fault" else stats.preemptions) >= 1
    assert (stats.completion_tokens, stats.kv_bytes) == (90 if cause == "fault" else 390, 0)


class Branches:
    """Random work on sessions and requests that branch from each other, in little memory."""

    def __init__(self, model, folder, path, seed):
        self.model, self.folder, self.path = model, folder, path
        self.random = random.Random(seed)
        self.sessions, self.prompts, self.most_shared = [], [SYSTEM[:200]], 0

    def tokens(self, *counts):
        return ids(self.random.randrange(2**30), self.random.choice(counts))

    def act(self):
        if not self.sessions:
            self.sessions.append(self.model.session())
            self.model.prefill({self.sessions[0]: self.tokens(150)})
        session, kinds = self.random.choice(self.sessions), "fork fork decode decode prefill"
        match self.random.choice(f"{kinds} rewind close save requests".split()):
            case "fork" if len(self.sessions) < 5:
                self.sessions += [session.fork(), session.fork()]
            case "decode":
                rows = self.random.sample(self.sessions, min(len(self.sessions), 3))
                for _ in range(self.random.choice([1, 2, 18])):
                    decode(self.model, rows)
            case "prefill" if len(session.tokens) < 260:
                self.model.prefill({session: self.tokens(3, 30, 70)})
            case "rewind":
                session.rewind(min(self.random.choice([1, 5, 60]), len(session.tokens) - 1))
            case "save":
                session.save(self.path)
                session.close()
                self.sessions[self.sessions.index(session)] = self.model.load_session(self.path)
            case "requests":
                self.requests()
            case _:
                self.sessions.remove(session)
                session.close()
        for each in self.random.sample(self.sessions, min(len(self.sessions), 1)):
            expected = stock_logits(self.folder, each.tokens)
            np.testing.assert_allclose(each.pending.logits, expected, atol=1e-3)
        self.model._backend.call(self.audit)

    def requests(self):
        stem = self.random.choice(self.prompts)[: self.random.choice([100, 200, 280])]
        prompts = [stem + self.tokens(2, 12, 40) * 2 for _ in range(3)]
        options = greedy(self.random.choice([5, 25]), speculation="prompt-lookup")
        for prompt, reply in zip(
            prompts, self.model.generate_many(prompts, **options), strict=True
        ):
            assert_greedy(self.folder, prompt, reply)
        self.prompts += prompts

    def audit(self, engine):
        ledger, store = engine.ledger, engine.store
        pieces = {piece for cache in store._caches.values() for piece in cache.prefix.pieces}
        assert store.shared_bytes == sum(piece.nbytes for piece in pieces)
        assert engine.budget.used <= engine.budget.ceiling
        assert store.nbytes <= ledger.kv + engine.budget.free
        # Nothing runs, so all of it can be evicted, and is counted once.
        assert ledger.kv == engine.prefix_cache.evictable_bytes
        self.most_shared = max(self.most_shared, *(piece.users for piece in pieces), 0)


@pytest.mark.usefixtures("short_prefixes")
@pytest.mark.parametrize("architecture", ["llama", "gemma3_text"])
def test_random_branching_changes_no_logits_and_leaks_nothing(
    load, checkpoint, tmp_path, architecture, seed=0
):
    def room(ledger):
        sequence = ledger.sequence_bytes(384) + 4 * ledger.store.snapshot_bytes
        return 3 * sequence + ledger.step_bytes(19, 3, [384] * 3)

    stock(folder := checkpoint(architecture))
    model = with_room(load, folder, room, prefill_chunk=32)
    gc.collect()
    floor, branches = mx.get_active_memory(), Branches(model, folder, tmp_path / "session", seed)
    for _ in range(30):
        branches.act()
    assert branches.most_shared >= 3
    for session in branches.sessions:
        session.close()
    engine = engine_of(model)
    model._backend.call(lambda _: engine.budget.make_room(engine.budget.obtainable))
    assert (engine.ledger.kv, engine.store.nbytes, model.stats().faults) == (0, 0, 0)
    mx.synchronize()
    assert mx.get_active_memory() - floor < 2**16


def test_a_shared_prefix_in_16_bits_is_as_exact_as_the_fused_kernel():
    """Keys with a large bias, as Qwen2.5 has. The kernel keeps its scores in float32."""
    random = np.random.default_rng(0)
    bias = 60 * random.normal(size=64)
    queries, keys, values = (
        mx.array(random.normal(size=shape) + offset).astype(mx.bfloat16)
        for shape, offset in (
            ((3, 4, 1, 64), bias / 9),
            ((1, 2, 90, 64), bias),
            ((1, 2, 90, 64), 0),
        )
    )
    whole = [mx.repeat(part, 3, axis=0) for part in (keys, values)]
    exact = mx.fast.scaled_dot_product_attention(
        *(part.astype(mx.float32) for part in (queries, *whole)), scale=0.11
    )
    leaf = SimpleNamespace(bits=None, plain=[values])
    shared, own = [keys[:, :, :80], values[:, :, :80]], [part[:, :, 80:] for part in whole]
    scaled = attend._scaled(queries, 0.11, leaf)
    output = products.attend_together(scaled, [shared], own, leaf, None, None)
    assert output.dtype == mx.bfloat16
    assert mx.abs(output - exact).max() < 2 * mx.finfo(mx.bfloat16).eps * mx.abs(exact).max()
