"""What the tests run on ranks: `python -m tests.ranks.scripts FUNCTION FOLDER OPTIONS`."""

import json
import os
import signal
import sys
import tempfile
from unittest import mock

import numpy as np

import mlxrt
from mlxrt.forward.packed import PackedModel
from mlxrt.memory import sharing
from tests.engine.support import GREEDY, engine_of, greedy, held_engine, ids, settled

RANK = int(os.environ.get("MLX_RANK", 0))
PROMPTS = [ids(seed, length) for seed, length in enumerate([9, 30, 21])]
COUNTS = [5, 2, 4]


def crowd(model):
    with held_engine():
        jobs = zip(PROMPTS, COUNTS, strict=True)
        streams = [model.stream(prompt, **greedy(count)) for prompt, count in jobs]
    return [list(stream.result().tokens) for stream in streams]


def reseated(model):
    """The last session takes a slot that came free, so slots and rows differ in order."""

    def decode(*chosen):
        rows = [sessions[i] for i in chosen]
        return model.decode([mlxrt.DecodeInput(s, s.pending.token, GREEDY) for s in rows])

    sessions = [model.session() for _ in range(5)]
    model.prefill({session: ids(seed, 4) for seed, session in enumerate(sessions)})
    tokens = decode(0, 1, 2, 3)
    sessions[1].close()
    return tokens + decode(0, 2, 3, 4) + decode(0, 2, 3, 4)


def branches(model):
    """Forks share a prefix, one is rewound into it, and the last gets it to itself."""
    parent = model.session()
    model.prefill({parent: ids(7, 20)})
    with mock.patch.object(sharing, "SHORTEST", 16):
        sessions = [parent, parent.fork(), parent.fork()]
    shared = engine_of(model).store.shared_bytes
    sessions[1].rewind(9)
    tokens = model.decode([mlxrt.DecodeInput(s, s.pending.token, GREEDY) for s in sessions])
    for session in sessions[1:]:
        session.close()
    tokens += model.decode([mlxrt.DecodeInput(parent, parent.pending.token, GREEDY)])
    return [tokens, shared > 0, engine_of(model).store.shared_bytes]


def features(load):
    """The same outcome is expected of a single process."""
    model = load()
    outcome = {"crowd": crowd(model), "reseated": reseated(model), "branches": branches(model)}
    chat = model.chat(system="Count: one two three four", **greedy(3))
    outcome["chat"] = [chat.send(text).text for text in ("one", "two")]
    with tempfile.TemporaryDirectory() as folder:
        chat.save(f"{folder}/chat")
        outcome["resumed"] = model.load_chat(f"{folder}/chat", **greedy(3)).send("three").text
    again = model.generate([*PROMPTS[1], *outcome["crowd"][1], 7], **greedy(2))
    outcome["again"] = [list(again.tokens), again.usage.cached_tokens > 0]
    drafted = model.generate(PROMPTS[2], **greedy(8, speculation="draft-model"))
    outcome["drafted"] = [list(drafted.tokens), drafted.speculation.proposed > 0]
    outcome["regex"] = model.generate("a colour", regex="red|green", temperature=0).text
    session = model.session()
    rows = np.random.default_rng(0).normal(size=(5, 64))
    model.prefill({session: ids(9, 8)}, spans={session: [mlxrt.Span(1, 6, rows)]})
    outcome["span"] = int(np.argmax(session.pending.logits))
    return {"outcome": outcome, "faults": settled(model).faults, **vars(model.info)}


def features_with_other_slabs(load):
    """Rank 1 has no room to pad slabs, so it places its sessions unlike rank 0."""
    if RANK:
        from mlxrt.ranks.follower import Follower

        start = Follower.__init__
        Follower.__init__ = lambda self, link, shard, _: start(self, link, shard, 0)
    return features(load)


def faults(load):
    """Each rank in turn fails to build a pass, once. Then a second model is asked for."""
    call, lengths = PackedModel._call, {len(PROMPTS[1 + RANK])}

    def failing(self, segments, decoding, tokens, taps):
        output = call(self, segments, decoding, tokens, taps)
        if len(tokens) in lengths:
            lengths.clear()
            raise RuntimeError("out of luck")
        return output

    PackedModel._call = failing
    with load() as model:
        tokens = [list(model.generate(prompt, **greedy(3)).tokens) for prompt in PROMPTS[1:3]]
        count = settled(model).faults
    return {"tokens": tokens, "faults": count, "second": _error_of(load)}


def death(load):
    """Rank 1 is killed after it has agreed to run a pass, which then never ends on rank 0."""
    from mlxrt.ranks.shard import Shard

    run = Shard.run

    def dying(self, segments, tokens, taps=()):
        output = run(self, segments, tokens, taps)
        if RANK and len(tokens) > 20:
            os.kill(os.getpid(), signal.SIGKILL)
        return output

    Shard.run = dying
    with load() as model:
        with held_engine():
            streams = [model.stream(prompt, **greedy(3)) for prompt in PROMPTS[:2]]
        works = [
            *(stream.result for stream in streams),
            lambda: model.generate("hi"),
            model.session,
        ]
        return list(map(_error_of, works))


def linger(load):
    with load():
        print("loaded", flush=True)
        signal.pause()


def _error_of(work):
    try:
        work()
    except mlxrt.MlxrtError as error:
        return f"{type(error).__name__}: {error}"


if __name__ == "__main__":
    name, folder, options = sys.argv[1:]
    print(json.dumps(globals()[name](lambda: mlxrt.load(folder, **json.loads(options)))))
