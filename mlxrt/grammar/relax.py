"""For a schema that is not strict: leaves out the keywords that cannot be enforced."""

from llguidance import LLMatcher

from mlxrt.errors import GrammarError
from mlxrt.grammar.schema import Node, check_keyword, checked_copy, walk


def relaxed(schema: Node, dropped: set[str], refused: set[str]) -> Node:
    """Adds what it leaves out to `dropped`. A `refused` keyword goes wherever it stands."""

    def drop_if_unenforceable(keyword: str, node: Node, path: str) -> None:
        if keyword in refused - {"oneOf"} or not _can_enforce(keyword, node, path):
            del node[keyword]
            dropped.add(keyword)

    root = checked_copy(schema)
    for node in list(walk(root, "#", drop_if_unenforceable)):
        if "oneOf" in refused and "oneOf" in node:
            node.setdefault("anyOf", node.pop("oneOf"))
            dropped.add("oneOf")
    return root


def _can_enforce(keyword: str, node: Node, path: str) -> bool:
    value = node[keyword]
    if keyword in ("pattern", "format"):
        return _compiles(keyword, value)
    if keyword == "patternProperties" and isinstance(value, dict):
        return all(_compiles("pattern", key) for key in value)
    try:
        check_keyword(keyword, node, path)
    except GrammarError:
        return keyword == "properties"  # too many of them: a limit, which stays a refusal
    return True


def _compiles(keyword: str, value: object) -> bool:
    try:
        grammar = LLMatcher.grammar_from_json_schema({"type": "string", keyword: value})
        return not LLMatcher.validate_grammar(grammar)
    except ValueError:
        return False
