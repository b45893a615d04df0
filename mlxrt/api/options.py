"""The options of a request."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Annotated, Any

from mlxrt.api.checks import checked_choice, checked_count
from mlxrt.api.defaults import with_defaults
from mlxrt.api.sampling import Sampling
from mlxrt.api.speculation import Exactness
from mlxrt.api.table import Option, check_names, rows_of
from mlxrt.errors import InvalidArgument

PRIORITIES = ("interactive", "default", "batch")
DEFAULT_PRIORITY = PRIORITIES.index("default")  # lower is more urgent
MAX_TOP_LOGPROBS = 20


def _stops(name: str, value: object) -> tuple[str, ...]:
    stops = (value,) if isinstance(value, str) else value
    if not isinstance(stops, list | tuple) or not all(isinstance(s, str) and s for s in stops):
        raise InvalidArgument(f"{name} must be a non-empty string or a list of them")
    return tuple(stops)


def _top_count(name: str, value: object) -> int | None:
    """True asks for the token's own logprob, and no alternatives."""
    if isinstance(value, bool):
        return 0 if value else None
    return checked_count(name, value, 0, MAX_TOP_LOGPROBS)


def _adapter_name(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise InvalidArgument(f"{name} must be a name in load's adapters, not {value!r:.40}")
    return value


def _tools(name: str, value: object) -> object:
    if not (isinstance(value, list | tuple) and any(map(callable, value))):
        return value
    from mlxrt.api.functions import definition  # it imports pydantic

    return [definition(tool) if callable(tool) else tool for tool in value]


def _mode(name: str, value: object) -> object:
    """Which modes there are depends on the model."""
    if not isinstance(value, str | bool | Mapping):
        raise InvalidArgument(f"{name} cannot be {value!r:.40}")
    return value


def _one_or_many(name: str, value: object) -> tuple[object, ...]:
    return tuple(value) if isinstance(value, list | tuple) else (value,)


@dataclass(frozen=True)
class Options:
    """Make one with `of`, which checks each value and brings it to the form that is shown here."""

    sampling: Annotated[Sampling, Option()]
    max_tokens: Annotated[
        int | None, Option("Cut a reply after this many tokens.", checked_count)
    ] = None
    stop: Annotated[tuple[str, ...], Option(check=_stops)] = ()
    ignore_eos: Annotated[bool, Option(in_every_api=True)] = False
    priority: Annotated[
        str, Option(check=partial(checked_choice, choices=PRIORITIES), in_every_api=True)
    ] = "default"
    adapter: Annotated[str | None, Option(check=_adapter_name)] = None
    logprobs: Annotated[int | None, Option(check=_top_count)] = None
    prompt_logprobs: Annotated[int | None, Option(check=_top_count)] = None
    return_progress: Annotated[bool, Option(in_every_api=True)] = False

    # The prompt
    raw: Annotated[bool, Option()] = False
    suffix: Annotated[str | None, Option()] = None
    tools: Annotated[Sequence[Mapping[str, Any]] | None, Option(check=_tools)] = None
    tool_choice: Annotated[str | Mapping[str, Any] | None, Option(check=_mode)] = None
    parallel_tool_calls: Annotated[bool, Option()] = True
    reasoning: Annotated[
        bool | str | None, Option("Turn the model's thinking on or off.", _mode, flag_type=bool)
    ] = None
    reasoning_budget: Annotated[
        int | None, Option("End thinking after this many tokens.", checked_count)
    ] = None
    continue_final_message: Annotated[bool, Option()] = False
    chat_template_kwargs: Annotated[dict[str, Any] | None, Option(in_every_api=True)] = None
    images: Annotated[Sequence[object], Option(check=_one_or_many)] = ()
    image_splitting: Annotated[bool, Option()] = True

    # The grammar
    schema: Annotated[Any, Option()] = None
    strict_schema: Annotated[bool, Option()] = True
    show_schema: Annotated[bool | None, Option(in_every_api=True)] = None  # None: if described
    regex: Annotated[str | None, Option()] = None
    grammar: Annotated[str | None, Option()] = None
    choices: Annotated[Sequence[str] | None, Option()] = None

    # Speculation
    speculation: Annotated[str | None, Option(in_every_api=True)] = None
    min_exactness: Annotated[Exactness | str | None, Option()] = None
    certificate: Annotated[str | None, Option()] = None

    @classmethod
    def of(cls, *layers: Mapping[str, Any]) -> "Options":
        """From a caller's keywords, over any layers of defaults."""
        given = with_defaults(*map(_spelt_out, layers))
        sampling = {name: given.pop(name) for name in rows_of(Sampling) if name in given}
        checked: dict[str, Any] = {name: ROWS[name].checked(given[name]) for name in given}
        return cls(Sampling(**sampling), **checked)

    def changed(self) -> dict[str, Any]:
        """The keywords that give these options, without those at their default."""
        keywords = self.sampling.given()
        for field in fields(self):
            value = getattr(self, field.name)
            if field.name != "sampling" and value != field.default:
                keywords[field.name] = value
        return keywords


ROWS = rows_of(Sampling) | rows_of(Options)  # by keyword


def _spelt_out(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """With the fields of `sampling=` as keywords. One that is also given by itself wins."""
    check_names(keywords, ROWS)
    given = {name: value for name, value in keywords.items() if value is not None}
    sampling = given.pop("sampling", None)
    if sampling is None:
        return given
    if not isinstance(sampling, Sampling):
        raise InvalidArgument("sampling must be an mlxrt.Sampling")
    return sampling.given() | given
