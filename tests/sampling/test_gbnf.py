"""GBNF means what it means in llama.cpp: a set of strings, however they are cut into lexemes."""

import itertools
import random

import pytest

from mlxrt.errors import GrammarError
from mlxrt.grammar.matcher import Constraint, Grammars
from tests import tiny
from tests.text.support import codec_for

ALPHABET = "ab "
LONGEST = 5
RECURS = '\nnested ::= "(" nested ")" | "!"'  # the same language, behind a rule that recurs


@pytest.fixture(scope="module")
def accepts():
    codec = codec_for(tiny.CHAT_TEMPLATE)
    grammars = Grammars(codec.hf_tokenizer, codec.vocab_size, codec.end_tokens)

    def accepts(grammar, text):
        return grammars.matcher(Constraint.of(grammar=grammar), None).completes(text.encode())

    return accepts


@pytest.mark.parametrize(
    ("grammar", "valid", "invalid"),
    [
        ('root ::= item "\\n" item\nitem ::= [a-z]+ [ \\n]?', ["a\nb", "a\n\nb", "a \nb"], ["ab"]),
        ('root ::= name " is " name\nname ::= [a-z ]+', ["ada is a is b"], ["ada is "]),
        ('root ::= n "0"\nn ::= [0-9]+', ["100"], ["0", "101"]),
        ('root ::= "<" .* ">"', ["<a\n>é>"], ["<a"]),
        ('root ::= "\\u0041\\x42" [&&~~^-] [^\\]/]', ["AB&é", "AB-x", "AB^x"], ["AB&]", "ABax"]),
        ('root ::= a-b aB\na-b ::= "x"{2,} | \naB ::= "y"{0}\n  | "z"', ["", "xxxz"], ["x", "y"]),
    ],
)
def test_rules_are_not_greedy(accepts, grammar, valid, invalid):
    recurring = grammar.replace("root ::=", "root ::= nested plain\nplain ::=") + RECURS
    for text in valid + invalid:
        assert accepts(grammar, text) == accepts(recurring, f"(!){text}") == (text in valid), text


def test_a_long_list_of_words_fits_in_a_grammar_that_recurs(accepts):
    words = " | ".join(f'"w{number}"' for number in range(5000))
    grammar = f'root ::= word | word "," root\nword ::= {words}'
    assert accepts(grammar, "w4999,w4,w49")
    assert not accepts(grammar, "w5000")


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ('root ::= ("a"', "never closed"),
        ('root ::= "a")', "out of place"),
        ('root ::= "a"\nb ::= "c', "line 2"),
        ('root ::= "\\q"', "not an escape"),
        ('top ::= "a"', "no rule named 'root'"),
    ],
)
def test_a_malformed_grammar_is_refused_with_the_cause(grammar, cause):
    with pytest.raises(GrammarError, match=cause):
        Constraint.of(grammar=grammar)


def joined(first, second):
    return {a + b for a in first for b in second if len(a + b) <= LONGEST}


def random_expression(rng, names, depth):
    """GBNF, and a function from the rules' languages to its own: the definition, spelt out."""
    kind = rng.choice(["text", "set", "name"] + ["both", "either", "repeat"] * depth)
    if kind == "name" and names:
        name = rng.choice(names)
        return name, lambda rules: rules[name]
    if kind in ("text", "name"):
        text = "".join(rng.choices(ALPHABET, k=rng.randint(1, 2)))
        return f'"{text}"', lambda rules: {text}
    if kind == "set":
        characters = rng.sample(ALPHABET, 2)
        return f"[{''.join(characters)}]", lambda rules: set(characters)
    one, first = random_expression(rng, names, depth - 1)
    two, second = random_expression(rng, names, depth - 1)
    if kind == "both":
        return f"({one} {two})", lambda rules: joined(first(rules), second(rules))
    if kind == "either":
        return f"({one} | {two})", lambda rules: first(rules) | second(rules)
    sign, low, high = rng.choice([("*", 0, 6), ("+", 1, 6), ("?", 0, 1), ("{1,2}", 1, 2)])

    def repeated(rules):
        powers = itertools.accumulate([first(rules)] * high, joined, initial={""})
        return set().union(*list(powers)[low:])

    return f"{one}{sign}", repeated


@pytest.mark.parametrize("seed", range(40))
def test_a_random_grammar_accepts_exactly_its_language(accepts, seed):
    rng, names = random.Random(seed), ["root", "x", "y"]
    rules = {}
    for place, name in enumerate(names):
        usable = names if seed % 2 else names[place + 1 :]
        one, first = random_expression(rng, usable, 2)
        two, second = random_expression(rng, usable, 2)
        rules[name] = f'{one} {two} | "b"', first, second
    languages = {name: {"b"} for name in names}
    before = None
    while languages != before:
        before = languages
        languages = {
            name: joined(first(before), second(before)) | {"b"}
            for name, (_, first, second) in rules.items()
        }
    grammar = "\n".join(f"{name} ::= {body}" for name, (body, *_) in rules.items())
    texts = ["".join(t) for n in range(LONGEST + 1) for t in itertools.product(ALPHABET, repeat=n)]
    assert {text for text in texts if accepts(grammar, text)} == languages["root"], grammar
