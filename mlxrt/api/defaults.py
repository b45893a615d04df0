"""What several requests share, under what each gives itself: options, and a system prompt."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mlxrt.api.messages import has_system
from mlxrt.api.options import Options
from mlxrt.errors import InvalidArgument

GRAMMARS = {"schema", "regex", "grammar", "choices"}


def keywords_over(own: Mapping[str, Any], shared: Mapping[str, Any]) -> dict[str, Any]:
    """A request's keywords, with `shared` in the gaps. Its grammar replaces one of any kind."""
    given = {name: value for name, value in own.items() if value is not None}
    replaced = GRAMMARS if given.keys() & GRAMMARS else ()
    return {k: v for k, v in shared.items() if v is not None and k not in replaced} | given


def options_over(own: Mapping[str, Any], shared: Mapping[str, Any]) -> Options:
    """The same, checked, however each spells its sampling."""
    sampling = Options.of(own).sampling.over(Options.of(shared).sampling)
    return replace(Options.of(keywords_over(own, shared)), sampling=sampling)


def with_system(prompt: Any, system: object, *, raw: object = False) -> Any:
    """The prompt under a system message, unless it has its own."""
    if system is None:
        return prompt
    if not isinstance(system, str):
        raise InvalidArgument("system must be a string")
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    is_chat = isinstance(messages, list | tuple) and messages and isinstance(messages[0], Mapping)
    if raw or not is_chat:
        raise InvalidArgument("a system prompt needs text or messages, and no raw=True (--raw)")
    return messages if has_system(messages) else [{"role": "system", "content": system}, *messages]
