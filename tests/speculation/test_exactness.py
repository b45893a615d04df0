"""Whatever is drafted, the reply is that of plain decoding."""

from functools import cache

import mlx.core as mx
import mlx_lm
import pytest

import mlxrt
from tests import tiny
from tests.speculation.strategies import Oracle

MODELS = {
    "full": ("llama", {}),
    "sliding": ("gemma3_text", {}),
    "recurrent": ("qwen3_next", {}),
    "quantised-kv": ("llama", {"kv_bits": 8}),
    "split": ("gemma2", {}),
    "serial": ("gpt_bigcode", {}),
}
PENALTIES = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": 0.2}
SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "green"]}, "name": {"type": "string"}},
    "required": ["colour", "name"],
}
SETTINGS = [
    {"temperature": 0},
    {"temperature": 0.9, "top_p": 0.95, "seed": 1, "logprobs": 2},
    {"temperature": 0, **PENALTIES, "logit_bias": {70: 3.0, 71: 3.0}},
    {"temperature": 1, "seed": 2, "regex": "[a-f ]{5} then always [a-z ]{60}", **PENALTIES},
    {"temperature": 0.8, "seed": 3, "schema": SCHEMA, "logit_bias": {80: 2.0}},
    {"sampler": mlxrt.Mirostat(3.0), "seed": 4},
]
LENGTH = 20  # with the prompt, well past the sliding window
KINDS = ["perfect", "partly", "random", "wrong", "tree", "wrong tree"]


class Bench:
    """A model that is also its own draft model, its requests, and their plain replies."""

    def __init__(self, folder, **options):
        self.folder = folder
        self.model = mlxrt.load(folder, draft_model=folder, **options)
        self.oracle = Oracle()
        self.model.register_strategy(self.oracle)
        self.requests = [
            (
                self.model.encode(f"{i} the red cat" + " and the dog" * i),
                {"max_tokens": LENGTH, **s},
            )
            for i, s in enumerate(SETTINGS)
        ]
        self.plain = self.together(["off"] * len(SETTINGS))
        for (prompt, _), reply in zip(self.requests, self.plain, strict=True):
            self.oracle.replies[tuple(prompt)] = reply.tokens

    def alone(self, index, speculation, **more):
        prompt, options = self.requests[index]
        return self.model.generate(prompt, speculation=speculation, **options | more)

    def together(self, speculations):
        streams = [
            self.model.stream(prompt, speculation=speculation, **options)
            for (prompt, options), speculation in zip(self.requests, speculations, strict=True)
        ]
        return [stream.result() for stream in streams]

    def check(self, replies):
        assert [reply.tokens for reply in replies] == [reply.tokens for reply in self.plain]
        assert [r.finish_reason for r in replies] == [r.finish_reason for r in self.plain]
        assert self.model.stats().faults == 0


@pytest.fixture(scope="module")
def benches(checkpoint):
    made = []

    @cache
    def get(name):
        architecture, options = MODELS[name]
        made.append(Bench(checkpoint(architecture), **options))
        return made[-1]

    yield get
    for each in made:
        each.model.close()


@pytest.fixture(autouse=True)
def no_strategy_fails(caplog):
    yield
    assert not [record.exc_info for record in caplog.get_records("call") if record.exc_info]


def test_the_plain_reply_is_stock_mlx_lms(benches):
    bench = benches("full")
    steps = mlx_lm.generate.__globals__["generate_step"](
        mx.array(bench.requests[0][0]), tiny.build_model("llama"), max_tokens=LENGTH
    )
    assert list(bench.plain[0].tokens) == [token for token, _ in steps]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", MODELS)
def test_any_draft_in_a_mixed_batch(benches, name, kind):
    bench = benches(name)
    bench.oracle.kind = kind
    replies = bench.together(["oracle"] * len(SETTINGS))
    bench.check(replies)
    for report in (replies[index].speculation for index in (0, 1, 2, 5)):  # those with no grammar
        assert report.proposed > 0
        if kind == "perfect":
            assert report.accepted == report.proposed > LENGTH // 2
        elif kind == "tree" and name in ("full", "quantised-kv"):
            assert report.proposed > report.accepted > LENGTH // 2
        elif kind in ("wrong", "tree", "wrong tree"):  # elsewhere a tree's first path is verified
            assert report.accepted == 0
    for ours, plain in zip(replies[1].logprobs, bench.plain[1].logprobs, strict=True):
        assert ours.logprob == pytest.approx(plain.logprob, abs=0.02)
        assert len(ours.top) == 2


@pytest.mark.parametrize("name", ["full", "sliding", "recurrent"])
def test_any_draft_alone(benches, name):
    bench = benches(name)
    for shift in (0, 3):
        replies = []
        for index in range(len(SETTINGS)):
            bench.oracle.kind = KINDS[(index + shift) % len(KINDS)]
            replies.append(bench.alone(index, "oracle"))
        bench.check(replies)


@pytest.mark.parametrize("name", MODELS)
def test_the_built_ins_beside_each_other_and_plain_rows(benches, name):
    bench = benches(name)
    bench.oracle.kind = "partly"
    replies = bench.together(["off", "draft-model", "oracle", "grammar", "grammar", "auto"])
    bench.check(replies)
    assert replies[0].speculation is None
    assert replies[3].speculation.accepted >= 5 and replies[4].speculation.accepted >= 5
    replies = bench.together(["prompt-lookup"] * len(SETTINGS))
    bench.check(replies)
    assert sum(reply.speculation.proposed for reply in replies) > 0


@pytest.mark.parametrize("name", ["full", "sliding", "recurrent"])
def test_a_model_that_drafts_for_itself_is_always_right_as_it_shares_the_noise(benches, name):
    bench = benches(name)
    replies = bench.together(["draft-model"] * len(SETTINGS))
    bench.check(replies)
    for reply in [*replies[:4], bench.alone(1, "draft-model")]:
        assert reply.speculation.accepted == reply.speculation.proposed > LENGTH // 2
        assert reply.speculation.exactness is mlxrt.Exactness.SEED_PATH_INVARIANT


@pytest.mark.parametrize("ending", ["stop", "end token", "max_tokens"])
@pytest.mark.parametrize("name", ["full", "sliding", "recurrent"])
def test_a_reply_ends_at_the_same_place_inside_an_accepted_draft(benches, name, ending):
    bench = benches(name)
    bench.oracle.kind = "perfect"
    prompt, tokens = bench.model.encode("9 a green tree"), bench.plain[0].tokens
    options = {"temperature": 0, "max_tokens": LENGTH}
    if ending == "end token":
        options |= {"regex": "[a-z]{4}[a-z]*", "logit_bias": {tiny.TURN_END: 100.0}}
    tokens = list(bench.model.generate(prompt, speculation="off", **options).tokens)
    bench.oracle.replies[tuple(prompt)] = [*tokens, tiny.TURN_END, 70, 70, 70]
    if ending == "stop":
        options["stop"] = bench.model.detokenize(tokens[3:5])
    elif ending == "max_tokens":
        options["max_tokens"] = 5
    plain = bench.model.generate(prompt, speculation="off", **options)
    reply = bench.model.generate(prompt, speculation="oracle", **options)
    assert (reply.tokens, reply.text) == (plain.tokens, plain.text)
    assert reply.finish_reason == ("length" if ending == "max_tokens" else "stop")
    assert len(reply.tokens) <= 5 and reply.speculation.accepted >= 1
    # The KV left behind as a prefix holds none of the draft's tail.
    longer = [*prompt, *reply.tokens, 90, 91]
    warm = bench.model.generate(longer, temperature=0, max_tokens=4, speculation="off")
    cold = bench.model.generate(
        longer, temperature=0, max_tokens=4, speculation="off", prompt_logprobs=True
    )
    assert warm.tokens == cold.tokens and warm.usage.cached_tokens > cold.usage.cached_tokens
