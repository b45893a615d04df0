"""Random histories of every operation, checked against a forward pass that has no cache."""

import json
import random
from collections import Counter
from itertools import takewhile

import mlx.core as mx
import pytest

from mlxrt.forward.packed import PackedModel, pack
from mlxrt.forward.patching.hooks import Packing
from mlxrt.forward.segment import Segment
from mlxrt.forward.structure import ModelStructure
from tests import tiny
from tests.forward.harness import cache_free, distance, to_numpy
from tests.kv.support import exported


class World:
    """Caches, the tokens that each should hold, and the logits that they gave."""

    def __init__(self, model, packed, seed):
        self.model, self.packed, self.store = model, packed, packed.store
        self.random = random.Random(seed)
        self.tokens = {}
        self.logits = {}  # by cache, then by position
        self.errors = []
        self.sharing = []  # further actions
        self.widest = 0  # the most rows that decoded on one shared prefix together

    def draw(self, count):
        return [self.random.randrange(3, 400) for _ in range(count)]

    def add(self, cache, tokens):
        self.tokens[cache], self.logits[cache] = tokens, {}

    def check(self, cache):
        assert cache.length == len(self.tokens[cache])
        if self.logits[cache]:
            expected = cache_free(self.model, self.tokens[cache])
            self.errors += [distance(row, expected[at]) for at, row in self.logits[cache].items()]
            self.logits[cache] = {}

    def step(self):
        caches = [cache for cache in self.tokens if self.random.random() < 0.85]
        segments, plain = [], self.random.random() < 0.5
        for cache in self.random.sample(caches, len(caches)):
            length = 1 if plain else self.random.choice([1, 1, 2, 5, 20, 34, 70])
            tentative = not plain and self.random.random() < 0.4
            logits = length if tentative else self.random.choice([0, 1, 1, length])
            segments.append(Segment(cache, length, logits, tentative))
        if not segments:
            return
        self.tighten(segments)
        fed = [self.draw(segment.length) for segment in segments]
        output = self.packed.run(segments, mx.array([token for ids in fed for token in ids]))
        mx.eval(output.state)
        slabs = Counter(s.cache.slab for s in segments if s.cache.prefix.length and s.length == 1)
        self.widest = max(self.widest, *slabs.values(), 0)
        assert self.store.nbytes <= self.store.limit
        rows = iter(() if output.logits is None else to_numpy(output.logits))
        for segment, ids in zip(segments, fed, strict=True):
            cache, kept = segment.cache, segment.length
            if segment.tentative:
                kept = self.random.randint(0, kept)
                self.store.accept(cache, range(kept))
            for row in range(segment.length - segment.logits, segment.length):
                logits = next(rows)
                if row < kept:
                    self.logits[cache][len(self.tokens[cache]) + row] = logits
            self.tokens[cache] = self.tokens[cache] + ids[:kept]
        self.store.limit = 1 << 40

    def tighten(self, segments):
        """Sometimes leave no room for padding, or only a little."""
        size, fed = self.store.bytes_for, {s.cache: s.length for s in segments}
        needed = self.store.shared_bytes + sum(
            size(c.length + fed.get(c, 0), c.prefix.length) + c.nbytes - size(c.length)
            for c in self.tokens
        )
        self.store.limit = int(needed * self.random.choice([1, 1.3, *[100] * 6]))

    def disturb(self):
        if len(self.tokens) < 3 or self.random.random() < 0.1:
            self.add(self.store.new(), [])
            return
        cache = self.random.choice(list(self.tokens))
        back = self.random.choice([0, 1, 3, 33, 34, 60])
        length = cache.reusable(cache.length - back)
        actions = ["fork", "cut", "snapshot", "snapshot", "shrink", "release", "copy"]
        action = self.random.choice(actions + self.sharing)
        if action == "release" or len(self.tokens) > 6 or cache.length > 270:
            self.check(cache)
            self.store.release(cache)
            del self.tokens[cache]
        elif action == "fork":
            self.add(self.store.fork(cache, length), self.tokens[cache][:length])
        elif action == "cut":
            self.check(cache)
            self.store.cut(cache, length)
            self.tokens[cache] = self.tokens[cache][:length]
        elif action == "share":
            if length > cache.prefix.length:
                self.store.share(cache, length)
                self.add(self.store.fork(cache, cache.length), self.tokens[cache])
        elif action == "refer":
            other = self.random.choice(list(self.tokens))
            pairs = zip(self.tokens[cache], self.tokens[other], strict=False)
            common = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
            self.store.refer(cache, other, self.random.choice([0, common, common]))
        elif action == "copy":
            arrays, meta = exported(self.store, cache)
            self.add(self.store.restore(arrays, json.loads(json.dumps(meta))), self.tokens[cache])
        else:
            getattr(self.store, action)(cache)

    def live(self, steps):
        """The worst error in any row of logits."""
        for _ in range(steps):
            self.disturb()
            self.step()
        for cache in self.tokens:
            self.check(cache)
            self.store.release(cache)
        assert self.store.nbytes == 0
        assert len(self.errors) > 50
        assert all(error >= 0 for error in self.errors), "NaN"
        return max(self.errors)


@pytest.mark.parametrize(
    "architecture",
    ["llama", "gemma3_text", "qwen3_5", "mamba2", "deepseek_v3", "gemma2", "baichuan_m1", "llama4"],
)
def test_any_history_gives_the_logits_of_its_tokens(architecture):
    model = tiny.build_model(architecture)
    assert World(model, pack(model, fingerprint=None), seed=1).live(40) < 1e-3


@pytest.mark.parametrize(
    ("architecture", "packing"),
    [
        ("gemma3_text", Packing("split", batches=True)),
        ("gemma3_text", Packing("serial", batches=False)),
        ("gemma3_text", Packing("serial", batches=False, slabs=False)),
        ("lfm2", Packing("serial", batches=False)),
    ],
)
def test_the_slower_tiers_keep_the_same_promise(architecture, packing):
    model = tiny.build_model(architecture)
    assert World(model, PackedModel(ModelStructure(model), packing), seed=2).live(30) < 1e-3


@pytest.mark.parametrize(
    ("architecture", "options", "kv_bits"),
    [
        ("gemma3_text", {"dtype": "bfloat16"}, None),
        ("lfm2", {"dtype": "bfloat16", "bits": 4}, None),
        ("gemma3_text", {}, 8),
    ],
)
def test_in_low_precision_only_rounding_differs(architecture, options, kv_bits):
    model = tiny.build_model(architecture, **options)
    error = World(model, pack(model, fingerprint=None, kv_bits=kv_bits), seed=3).live(12)
    wrong_context = distance(cache_free(model, [5, 6, 7])[-1], cache_free(model, [8, 9, 7])[-1])
    assert error < 0.15 * wrong_context


@pytest.mark.parametrize(
    ("architecture", "kv_bits", "metal"),
    [("llama", None, "0"), ("gpt_oss", None, "1"), ("lfm2", None, "1"), ("llama", 8, "1")],
)
def test_shared_prefixes_change_no_logits_and_leak_nothing(
    monkeypatch, architecture, kv_bits, metal
):
    monkeypatch.setenv("MLXRT_METAL_SETTINGS", metal)
    monkeypatch.setattr("mlxrt.forward.attention.products._VALUE_BLOCK", 16)
    model = tiny.build_model(architecture)
    world = World(model, pack(model, fingerprint=None, kv_bits=kv_bits), seed="metal")
    world.sharing = ["share"] * 5 + ["refer", "cut", "fork"]
    wrong_context = distance(cache_free(model, [5, 6, 7])[-1], cache_free(model, [8, 9, 7])[-1])
    assert world.live(30) < (0.05 * wrong_context if kv_bits else 1e-3)
    assert world.widest >= 2
    assert world.store.shared_bytes == 0
