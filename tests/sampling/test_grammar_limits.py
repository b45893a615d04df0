"""Grammars that are huge, deep or hold control characters."""

import json
import sys
import threading

import jsonschema
import pytest
from transformers import AutoTokenizer

from mlxrt.errors import GrammarError
from mlxrt.grammar import matcher as grammar
from mlxrt.grammar.matcher import MAX_PARTS, Constraint, Grammars
from mlxrt.grammar.schema import MAX_DEPTH, MAX_OPTIONAL_PROPERTIES
from tests.sampling.test_grammar import ENDS, WIDTH, babble


@pytest.fixture(scope="module")
def tokenizer(checkpoint):
    return AutoTokenizer.from_pretrained(checkpoint())


@pytest.fixture(scope="module")
def build(tokenizer):
    grammars = Grammars(tokenizer, WIDTH, ENDS)
    return lambda **options: grammars.matcher(Constraint.of(**options), None)


def refs(count):
    chain = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(count)}
    return {"schema": {"$ref": "#/$defs/0", "$defs": {**chain, str(count): {"const": 7}}}}


def rules(count, line="r{}: r{}\n", start="start: r0\n", end='r{}: "7"'):
    chain = "".join(line.format(i, i + 1) for i in range(count))
    return {"grammar": start + chain + end.format(count)}


def terminals(count):
    return rules(count, "R{}: R{}\n", "start: R0\n", 'R{}: "7"')


def gbnf(count):
    return rules(count, "r{} ::= r{}\n", "root ::= r0\n", 'r{} ::= "7"')


def nested(depth):
    schema = {"const": 7}
    for _ in range((depth - 1) // 2):
        schema = {"anyOf": [schema]}
    return {"schema": schema}


def optional(count):
    return {"schema": {"properties": {f"p{i}": True for i in range(count)}}}


@pytest.mark.parametrize(
    ("make", "size"), [(refs, 2500), (rules, 4000), (terminals, 4000), (nested, MAX_DEPTH)]
)
def test_long_chains_compile_and_are_enforced(build, tokenizer, make, size):
    assert babble(build(**make(size)), tokenizer, 0) == "7"


@pytest.mark.parametrize(
    ("make", "size", "limit"),
    [
        (refs, MAX_PARTS // 2, "50,000"),
        (rules, MAX_PARTS, "50,000"),
        (gbnf, MAX_PARTS, "50,000"),
        (nested, MAX_DEPTH + 1, "120 levels"),
        (nested, 5000, "120 levels"),
        (optional, MAX_OPTIONAL_PROPERTIES + 1, "2,000"),
    ],
)
def test_beyond_a_limit_the_refusal_names_it(build, make, size, limit):
    with pytest.raises(GrammarError, match=f"the limit is {limit}"):
        build(**make(size))


def test_other_threads_run_while_a_schema_compiles(build, monkeypatch):
    compile_, ran_meanwhile = grammar.LLMatcher, []

    def watched(*arguments, **options):
        go, ran = threading.Event(), threading.Event()
        threading.Thread(target=lambda: go.wait() and ran.set()).start()
        usual = sys.getswitchinterval()
        sys.setswitchinterval(60)  # so the other thread runs only if this one lets go of the GIL
        try:
            go.set()
            matcher = compile_(*arguments, **options)
            ran_meanwhile.append(ran.is_set())
        finally:
            sys.setswitchinterval(usual)
        return matcher

    monkeypatch.setattr(grammar, "LLMatcher", watched)
    build(**refs(2400))
    assert ran_meanwhile == [True]


def matching(pattern):
    return {"type": "string", "pattern": f"^{pattern}$"}


@pytest.mark.parametrize(
    "schema",
    [
        {"enum": ["a\x1b[0m"]},
        {"const": "".join(map(chr, [*range(32), 127]))},
        {"const": {"k\x01": ["\x02"]}},
        {"$ref": "#/components/x", "components": {"x": {"const": "a\x7f"}}},
        {"type": "object", "properties": {"k\x01": {"const": "\0"}}, "required": ["k\x01"]},
        *map(matching, ["a\x1bb", r"a\x1Bb", r"a\u001bb", r"a[\x7f]b", r"a\vb"]),
    ],
)
def test_control_characters_in_constants_are_kept(build, tokenizer, schema):
    jsonschema.validate(json.loads(babble(build(schema=schema), tokenizer, 0, 400)), schema)


def test_control_characters_never_give_a_key_a_second_spelling(build):
    schema = {"properties": {"k": {"const": "\x1b"}}, "additionalProperties": True}
    with pytest.raises(GrammarError, match="control character"):
        build(schema=schema)
    for harmless in (r"[^\x00-\x1f]+", r"[\x00-\x7f]*", r"\u0041\n"):
        assert build(schema={**schema, "properties": {"k": matching(harmless)}})
