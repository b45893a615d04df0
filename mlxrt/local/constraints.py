"""A request's grammar: its schema and its tools', each held to as strictly as it asks."""

import json
from dataclasses import replace
from typing import Any, NamedTuple

from mlxrt.api.options import Options
from mlxrt.errors import GrammarError
from mlxrt.sampling.given_schemas import json_schema
from mlxrt.sampling.grammar import Constraint, Grammars, Matcher
from mlxrt.sampling.relax import relaxed
from mlxrt.text.prompt import Prompt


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
    try:
        return _compile_relaxed(grammars, options, prompt, one_of=False)
    except GrammarError as error:
        if "oneOf" not in str(error):  # only the compiler can tell whether branches overlap
            raise
    return _compile_relaxed(grammars, options, prompt, one_of=True)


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
    grammars: Grammars, options: Options, prompt: Prompt, *, one_of: bool
) -> Compiled:
    """The prompt is already written, so the model still sees each schema whole."""
    dropped: set[str] = set()
    schema, layout = options.schema, prompt.layout
    if schema is not None and not options.strict_schema:
        schema = relaxed(json_schema(schema), dropped, one_of=one_of)
    tools = {
        name: parameters if name in layout.strict else relaxed(parameters, dropped, one_of=one_of)
        for name, parameters in layout.tools.items()
    }
    prompt = replace(prompt, layout=replace(layout, tools=tools))
    return _compile(grammars, options, schema, prompt)._replace(unenforced=tuple(sorted(dropped)))
