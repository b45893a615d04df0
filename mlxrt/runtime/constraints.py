"""A request's grammar: its schema and its tools', each held to as strictly as it asks."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from mlxrt.api.options import Options
from mlxrt.errors import GrammarError
from mlxrt.grammar.given_schemas import has_description, json_schema
from mlxrt.grammar.labels import Labels
from mlxrt.grammar.matcher import Constraint, Grammars, Matcher
from mlxrt.grammar.relax import relaxed
from mlxrt.text.codec import Codec
from mlxrt.text.prompts.prompt import Prompt

# What only compiling shows: branches that overlap, or a keyword that a call format cannot spell.
_REFUSED = re.compile(r"(?<=\A')\w+(?=' in a tool's parameters)|oneOf")


class Compiled(NamedTuple):
    constraint: Constraint | None
    matcher: Matcher | None
    unenforced: tuple[str, ...] = ()


def compile_grammar(grammars: Grammars, options: Options, prompt: Prompt) -> Compiled:
    try:
        return _compile(grammars, options, options.schema, prompt)
    except GrammarError:
        if options.strict_schema and prompt.layout.tools.keys() <= prompt.layout.strict:
            raise
    refused: set[str] = set()
    while True:
        try:
            return _compile_relaxed(grammars, options, prompt, refused)
        except GrammarError as error:
            named = _REFUSED.search(str(error))
            if not named or named[0] in refused:
                raise
            refused.add(named[0])


def shows_schema(options: Options) -> bool:
    """Descriptions are written for the model. A schema without any only distracts a small one."""
    if options.schema is None:
        return False
    if options.show_schema is None:
        return has_description(json_schema(options.schema))
    return options.show_schema


def encode_labels(codec: Codec, prompt: Prompt, texts: Sequence[str], limit: int) -> Labels | None:
    """Each label has the tokens that `score` would give it, up to the reply's `limit`."""
    layout = prompt.layout
    opening = prompt.tokens[-1:] + codec.encode_markup(layout.header)
    paths = []
    for text in texts:
        tokens = codec.encode_answer(opening, text, layout)
        padding = " " if layout.leading_space and not text[0].isspace() else ""
        if b"".join(map(codec.token_bytes, tokens)) != (padding + text).encode():
            return None  # the tokenizer normalises it, so only the grammar can spell it
        paths.append(tuple(tokens[:limit]))
    return Labels(
        texts=tuple(text.encode() for text in texts),
        tokens=tuple(paths),
        open_reply=layout.thought == "closed" and not layout.header and not layout.calls,
    )


def describe(schema: Any) -> str:
    """The words with which `show_schema` shows it to the model."""
    try:
        text = json.dumps(json_schema(schema), ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise GrammarError(f"invalid schema: {error}") from error
    return f"Answer with JSON that matches this schema:\n{text}"


def _compile(grammars: Grammars, options: Options, schema: Any, prompt: Prompt) -> Compiled:
    constraint = Constraint.of(
        schema=schema, regex=options.regex, grammar=options.grammar, choices=options.choices
    )
    matcher = grammars.matcher(constraint, prompt.frame(constraint is not None))
    return Compiled(constraint and replace(constraint, schema=options.schema), matcher)


def _compile_relaxed(
    grammars: Grammars, options: Options, prompt: Prompt, refused: set[str]
) -> Compiled:
    """The prompt is already written, so the model still sees each schema whole."""
    dropped: set[str] = set()
    schema = options.schema
    layout = prompt.layout
    if schema is not None and not options.strict_schema:
        schema = relaxed(json_schema(schema), dropped, refused)
    tools = {
        name: parameters if name in layout.strict else relaxed(parameters, dropped, refused)
        for name, parameters in layout.tools.items()
    }
    prompt = replace(prompt, layout=replace(layout, tools=tools))
    return _compile(grammars, options, schema, prompt)._replace(unenforced=tuple(sorted(dropped)))
