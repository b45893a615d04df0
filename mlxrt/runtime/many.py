"""Many prompts in shared passes, each with its own options and its own outcome."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from mlxrt.api.backend import PromptLike
from mlxrt.api.defaults import with_defaults
from mlxrt.api.messages import with_system
from mlxrt.api.options import Options
from mlxrt.api.reply import Reply
from mlxrt.api.stream import InFlight
from mlxrt.engine.spec import RequestSpec
from mlxrt.errors import InvalidArgument, MlxrtError
from mlxrt.runtime.backend import LocalBackend


def generate(
    backend: LocalBackend,
    rows: Sequence[tuple[PromptLike, Mapping[str, Any]]],
    shared: Mapping[str, Any],
    return_errors: bool,
    progress: bool,
) -> list[Reply | MlxrtError]:
    """`shared` and each row's keywords may hold `system` too."""
    Options.of(_without_system(shared))  # a slip here is no row's fault
    specs: dict[int, RequestSpec] = {}
    outcomes: dict[int, Reply | MlxrtError] = {}
    for row, (prompt, own) in enumerate(rows):
        try:
            options = Options.of(_without_system(own), _without_system(shared))
            system = with_defaults(own, shared).get("system")
            [spec] = backend.prepare(with_system(prompt, system, raw=options.raw), options)
            specs[row] = replace(spec, streaming=False)
        except MlxrtError as error:
            if not return_errors:
                raise _in_row(error, row) from error.__cause__
            outcomes[row] = _in_row(error, row)
    with InFlight[int]() as running:
        for row, stream in zip(specs, backend.start(list(specs.values())), strict=True):
            running.add(row, stream)
        specs.clear()
        for _ in _with_bar(range(len(running))) if progress else range(len(running)):
            row, outcome = running.take()
            outcomes[row] = outcome if isinstance(outcome, Reply) else _in_row(outcome, row)
    replies = [outcomes[row] for row in range(len(rows))]
    failed = [each for each in replies if isinstance(each, MlxrtError)]
    if failed and not return_errors:
        raised = copy.copy(failed[0])
        raised.replies = replies
        raise raised from failed[0].__cause__
    return replies


def rows_of(prompts: Any, row_options: Any) -> list[tuple[PromptLike, Mapping[str, Any]]]:
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        raise InvalidArgument("generate_many takes a list of prompts")
    prompts = list(prompts)
    if row_options is None:
        return [(prompt, {}) for prompt in prompts]
    own: list[Any] = list(row_options) if isinstance(row_options, Iterable) else [None]
    if len(own) != len(prompts) or not all(isinstance(each, Mapping) for each in own):
        raise InvalidArgument(f"row_options must be {len(prompts)} dicts, one for each prompt")
    return list(zip(prompts, own, strict=True))


def _without_system(keywords: Mapping[str, Any]) -> Mapping[str, Any]:
    return {name: value for name, value in keywords.items() if name != "system"}


def _in_row(error: MlxrtError, row: int) -> MlxrtError:
    """A copy, since one failure of the engine is the outcome of every row."""
    named = copy.copy(error)
    named.args = (f"row {row}: {error}",)
    named.row = row
    named.__cause__ = error.__cause__
    return named


def _with_bar(steps: Sequence[int]) -> Iterable[int]:
    from rich.console import Console
    from rich.progress import track

    return track(steps, "Generating", console=Console(stderr=True))
