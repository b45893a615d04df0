import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import mlx.core as mx
import numpy as np
import pydantic
import pytest
from transformers import AutoTokenizer

from mlxrt.api.sampling import Sampling
from mlxrt.errors import GenerationError, GrammarError
from mlxrt.grammar.matcher import Constraint, Grammars
from mlxrt.sampling.draw import SampleRow, draw
from mlxrt.sampling.sampler import Sampler
from tests.sampling.schemas import DIGIT, FLAG, SCHEMAS, record

WIDTH = 500  # wider than the vocabulary, and no multiple of eight
ENDS = {0, 2}


@pytest.fixture(scope="module")
def tokenizer(checkpoint):
    return AutoTokenizer.from_pretrained(checkpoint())


@pytest.fixture(scope="module")
def grammars(tokenizer):
    return Grammars(tokenizer, WIDTH, ENDS)


@pytest.fixture
def build(grammars):
    return lambda frame=None, **options: grammars.matcher(Constraint.of(**options), frame)


@pytest.fixture
def encode(tokenizer):
    return lambda text: tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)


@pytest.fixture
def accepts(encode):
    return lambda matcher, text: matcher.allowed_prefix([*encode(text), 2]) > len(encode(text))


def allowed(matcher, ahead=()):
    bits = np.unpackbits(np.frombuffer(matcher.mask(ahead), np.uint8), bitorder="little")
    return set(np.flatnonzero(bits).tolist())


def babble(matcher, tokenizer, seed, limit=150):
    """The text that flat logits give under `matcher`, or None if it does not end."""
    sampler, tokens = Sampler(Sampling(seed=seed)), []
    sampler.begin([5], matcher=matcher)
    for _ in range(limit):
        (drawn,) = draw(mx.zeros((1, WIDTH)), [SampleRow(sampler)]).read()
        assert drawn.error is None
        sampler.commit(drawn.token)
        if drawn.token in ENDS:
            return tokenizer.decode(tokens)
        tokens.append(drawn.token)
    return None


@pytest.mark.parametrize(("schema", "bounded"), SCHEMAS)
def test_random_replies_validate_and_bounded_ones_end(build, tokenizer, schema, bounded):
    texts = [babble(build(schema=schema), tokenizer, seed) for seed in range(8)]
    assert not bounded or None not in texts
    for text in filter(None, texts):
        jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"regex": r"\d{2}/[a-c]\n"}, r"[0-9]{2}/[a-c]\n"),
        ({"regex": ""}, ""),
        ({"choices": ["", 'é"\\', "a|b", "🙂"]}, r'|é"\\|a\|b|🙂'),
        ({"choices": ["x<|im_end|>y<|im_start|>"]}, r"x<\|im_end\|>y<\|im_start\|>"),
        ({"grammar": 'start: "(" N ")"\nN: /[0-9]{1,3}/'}, r"\([0-9]{1,3}\)"),
        ({"grammar": '# GBNF\nroot ::= "::=" my-x{2}\nmy-x ::= [b-c]'}, "::=[bc]{2}"),
        ({"grammar": 'start: "%json " /%json/ "a ::= b" // %json'}, "%json %jsona ::= b"),
    ],
)
def test_regex_choices_lark_and_gbnf(build, tokenizer, options, pattern):
    for seed in range(8):
        assert re.fullmatch(pattern, babble(build(**options), tokenizer, seed))


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        (record(a={"items": {"not": FLAG}}), "'not' at #/properties/a/items"),
        ({"$defs": {"a": {"if": FLAG}}}, "'if'"),
        ({"dependencies": {"a": ["b"]}}, "dependencies"),
        ({"type": "string", "max_length": 3}, "maxLength"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        ({"x-guidance": {"lenient": True}}, "x-guidance"),
        ({"type": "string", "format": "colour"}, "colour"),
        ({"oneOf": [record(a=FLAG), record(b=FLAG)]}, "oneOf"),
        ({"type": "text"}, "text"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"$ref": "#"}, "no text can satisfy"),
        ({"properties": {"a": "string"}}, "#/properties/a"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name_wherever_it_appears(build, schema, named):
    embedded = f"start: %json {json.dumps(schema)}"
    for options in ({"schema": schema}, {"grammar": embedded}, {"frame": embedded}):
        with pytest.raises(GrammarError, match=re.escape(named)):
            build(**options)


@pytest.mark.parametrize(
    "options",
    [
        {"regex": "("},
        {"regex": "a\\"},
        {"regex": "(?=a)b"},
        {"regex": 5},
        {"regex": "\ud800"},
        {"regex": "a", "choices": ["a"]},
        {"choices": []},
        {"choices": "yes"},
        {"choices": [1]},
        {"grammar": " "},
        {"grammar": "start: missing"},
        {"grammar": "root ::= missing"},
        {"grammar": "start: %json {"},
        {"schema": "{}"},
        {"schema": type("UnknownToPydantic", (), {})},
        {"schema": {"maximum": float("nan")}},
        {"schema": {"const": {1}}},
    ],
)
def test_malformed_constraints_are_refused(build, options):
    with pytest.raises(GrammarError):
        build(**options)


def test_a_remote_ref_is_never_fetched(build):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        with pytest.raises(GrammarError, match="never fetched"):
            build(schema=record(a={"$ref": f"http://127.0.0.1:{listener.getsockname()[1]}/s"}))
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_whitespace_is_bounded_in_schemas_and_frames(build, accepts):
    schema = {"type": "object"}
    for matcher in (build(schema=schema), build(f"start: %json {json.dumps(schema)}")):
        assert accepts(matcher, '{"a": [1, 2],"b":"  "}')
        for text in (" {}", "{} ", "{\n}", '{"a":  1}', '{"a": [1,  2]}'):
            assert not accepts(matcher, text)


def test_extra_properties_need_asking_for_and_cannot_shadow_listed_ones(build, accepts):
    schema = record(a=DIGIT)
    assert not accepts(build(schema=schema), '{"a":1,"b":2}')
    assert schema == record(a=DIGIT)
    open_ended = build(schema=schema | {"additionalProperties": True})
    assert accepts(open_ended, '{"a":1,"b":"\\n\\"\\\\"}')
    assert not accepts(open_ended, '{"a":1,"\\u0061":"x"}')
    assert accepts(build(schema=schema | {"required": ["a", "b"]}), '{"a":1,"b":2}')


@pytest.mark.parametrize("bound", [0, 3, -2, 10**8])
def test_an_exclusive_bound_is_never_reached(build, accepts, bound):
    above = {"type": "number", "exclusiveMinimum": bound, "maximum": bound + 0.5}
    below = {"type": "number", "exclusiveMaximum": bound, "minimum": bound - 0.5}
    for schema, inside in ((above, bound + 0.25), (below, bound - 0.25)):
        matcher = build(schema=schema)
        assert accepts(matcher, str(inside))
        assert not accepts(matcher, str(bound))
        assert not accepts(matcher, f"{bound}.0")


def test_pydantic_classes_parse_to_instances(build, tokenizer):
    class Pet(pydantic.BaseModel):
        legs: int = pydantic.Field(ge=0, le=8)

    class Person(pydantic.BaseModel):
        name: str = pydantic.Field(max_length=3)
        pet: Pet | None

    constraint = Constraint.of(schema=Person)
    assert isinstance(constraint.parse(babble(build(schema=Person), tokenizer, 0)), Person)
    with pytest.raises(GenerationError, match="pet"):
        constraint.parse('{"name": "Al"}')
    assert Constraint.of(schema=DIGIT).parse("7") == 7
    assert Constraint.of(regex="7").parse("7") is None


def test_a_frame_holds_the_answer(build, accepts):
    matcher = build('start: /[a-z]*/ "!" @answer', schema=DIGIT)
    assert accepts(matcher, "hmm!7")
    assert not accepts(matcher, "hmm!x")
    assert build() is None


def test_every_end_token_ends_a_complete_text_and_no_other(build, encode, tokenizer):
    matcher = build(regex="(?s).+")
    assert not allowed(matcher) & ENDS
    assert allowed(matcher, encode("a")) >= ENDS
    assert max(allowed(matcher)) < len(tokenizer) < WIDTH
    done = build(regex="a")
    done.commit(*encode("a"))
    assert done.finished
    assert allowed(done) == ENDS


def test_an_end_token_with_ordinary_text_cannot_cut_a_reply_short(tokenizer, encode):
    (letter,) = encode("q")
    matcher = Grammars(tokenizer, WIDTH, {2, letter}).matcher(Constraint.of(regex="[a-z]{5}"), None)
    assert letter not in allowed(matcher)


def test_matchers_share_no_state(build, encode):
    first = build(regex="[ab][cd]")
    start = allowed(first)
    first.commit(*encode("a"))
    clone = first.clone()
    clone.commit(*encode("c"))
    assert allowed(build(regex="[ab][cd]")) == start
    assert clone.finished
    assert not first.finished
    first.reset()
    assert allowed(first) == start


def test_forced_text_and_look_ahead_change_nothing(build, encode, tokenizer):
    matcher = build(regex="12345[67]")
    assert tokenizer.decode(matcher.forced()) == "12345"
    assert matcher.forced_bytes() == b"12345"
    assert allowed(matcher, encode("12345")) == {*encode("6"), *encode("7")}
    assert matcher.allowed_prefix([*encode("12"), *encode("9")]) == len(encode("12"))
    assert tokenizer.decode(matcher.forced()) == "12345"


def test_a_failed_matcher_fails_its_row_for_good_and_no_other(build, encode):
    broken, free = Sampler(Sampling()), Sampler(Sampling(temperature=0))
    broken.begin([5], matcher=build(regex="a+"))
    with pytest.raises(GenerationError):
        broken.commit(*encode("b"))
    with pytest.raises(GenerationError):
        broken.commit(2)
    bad, good = draw(mx.eye(WIDTH)[7:9], [SampleRow(broken), SampleRow(free)]).read()
    assert "grammar" in str(bad.error)
    assert not broken.matcher.finished
    assert (good.token, good.error) == (8, None)


def test_a_host_sampler_sees_the_mask_and_must_obey_it(build, encode):
    results = []
    for pick in (np.argmax, np.argmin):
        sampler = Sampler(Sampling(sampler=lambda logits, _, pick=pick: pick(logits)))
        sampler.begin([5], matcher=build(regex="a"))
        results += draw(mx.zeros((1, WIDTH)), [SampleRow(sampler)]).read()
    assert [results[0].token] == encode("a")
    assert "forbids" in str(results[1].error)


def test_grammars_compile_from_many_threads(tokenizer, accepts):
    grammars = Grammars(tokenizer, WIDTH, ENDS)

    def check(number):
        return accepts(grammars.matcher(Constraint.of(regex=f"x{number % 3}"), None), "x1")

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(check, range(12))) == [False, True, False] * 4
