"""`mlxrt generate`: one reply, or one for each row of a file."""

import csv
import os
import stat
import sys
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from mlxrt.api.defaults import with_defaults
from mlxrt.cli.arguments import check_image, read_schema
from mlxrt.cli.opening import ModelSlot, Opened, ServerFlags
from mlxrt.cli.options import LoadFlags, ModelName, SamplingFlags, SystemFlags, with_flag_groups
from mlxrt.cli.reply import PlainWriter, describe_sampling, show, summarise
from mlxrt.errors import InvalidArgument
from mlxrt.system.terminal import notice
from mlxrt.system.text_files import STDIN, read_text


@dataclass(frozen=True)
class RequestFlags:
    """What a request holds beside its prompt and its sampling."""

    image: Annotated[list[Path] | None, Option(help="An image to show. Repeatable.")] = None
    image_splitting: Annotated[bool | None, Option(help="Off gives one tile an image.")] = None
    schema: Annotated[str | None, Option(help="The reply's JSON Schema, or a file with it.")] = None
    choices: Annotated[str | None, Option(help="The replies to choose from: good,bad.")] = None
    regex: Annotated[str | None, Option(help="A pattern that the reply must match.")] = None
    grammar: Annotated[Path | None, Option(help="A file with a Lark or GBNF grammar.")] = None
    stop: Annotated[list[str] | None, Option(help="End at this text. Repeatable.")] = None
    raw: Annotated[
        bool, Option("--raw", "--ignore-chat-template", help="Continue the prompt as plain text.")
    ] = False

    def keywords(self) -> dict[str, Any]:
        constraints = (self.schema, self.choices, self.regex, self.grammar)
        if sum(flag is not None for flag in constraints) > 1:
            raise InvalidArgument("give only one of --schema, --choices, --regex and --grammar")
        return {
            "images": [check_image(path) for path in self.image] if self.image else None,
            "image_splitting": self.image_splitting,
            "schema": None if self.schema is None else read_schema(self.schema),
            "choices": None if self.choices is None else _split_choices(self.choices),
            "regex": self.regex,
            "grammar": read_text(self.grammar) if self.grammar else None,
            "stop": self.stop or None,
            "raw": self.raw,
        }


def _split_choices(text: str) -> list[str]:
    """Read as CSV, so that a choice in quotation marks may hold a comma."""
    cells = chain.from_iterable(csv.reader(text.splitlines(), skipinitialspace=True))
    choices = [cell.strip() for cell in cells if cell.strip()]
    if not choices:
        raise InvalidArgument("--choices is empty; write it like good,bad")
    return choices


def _read_prompt(words: list[str]) -> str:
    if not words and sys.stdin.isatty():
        raise InvalidArgument("give a prompt as an argument, on stdin or with --batch")
    parts = (read_text(STDIN).removesuffix("\n") if w == "-" else w for w in words or ["-"])
    if not (prompt := " ".join(parts)).strip():
        raise InvalidArgument("the prompt is empty")
    return prompt


def _has_unread_input() -> bool:
    """Judged without reading, which would hang a script that leaves its pipe open."""
    with suppress(OSError, ValueError):
        status = os.fstat(sys.stdin.fileno())
        is_file = stat.S_ISREG(status.st_mode)
        return stat.S_ISFIFO(status.st_mode) or (is_file and status.st_size > 0)
    return False


@with_flag_groups
def generate(
    *,
    words: Annotated[
        list[str] | None, Argument(metavar="PROMPT", help="With none, or for a -, reads stdin.")
    ] = None,
    model: ModelName = None,
    prompt: Annotated[str | None, Option("--prompt", "-p", help="The same as PROMPT.")] = None,
    system: SystemFlags,
    batch: Annotated[
        Path | None, Option(help="Answer each row of this file: a table, JSON or prompts.")
    ] = None,
    template: Annotated[
        str | None, Option(help="With --batch, the prompt for a row: 'Sentiment of: {text}'.")
    ] = None,
    image_column: Annotated[
        str | None,
        Option(help="With --template, a column of image paths, from the table's folder."),
    ] = None,
    output: Annotated[
        Path | None, Option(help="With --batch, a .csv, .tsv, .jsonl or .json file. It resumes.")
    ] = None,
    request: RequestFlags,
    sampling: SamplingFlags,
    where: ServerFlags,
    loading: LoadFlags,
) -> None:
    """Answer one prompt, or a file of them."""
    if bool(words) + (prompt is not None) + (batch is not None) > 1:
        raise InvalidArgument("give only one of PROMPT, --prompt and --batch")
    if batch is None and (template is not None or output is not None):
        raise InvalidArgument("--template and --output go with --batch")
    if image_column is not None and template is None:
        raise InvalidArgument("--image-column goes with --batch and --template")
    options = request.keywords() | sampling.keywords()
    system_prompt = system.read()
    slot = ModelSlot(where, loading)
    if batch is not None:
        from mlxrt.tables.batch import open_batch

        with open_batch(batch, template, output, image_column) as rows, slot:
            opened = slot.open(model)
            system_prompt = opened.system_under(system_prompt, raw=request.raw)
            options = with_defaults(options, opened.sampling)
            # On a server, only the persona's name tells which adapter answers.
            is_named = opened.persona in opened.backend.info.adapters
            adapter = opened.persona if is_named else loading.get("adapter")
            failures = rows.run(opened.backend, system_prompt, options, adapter)
        raise Exit(1 if failures else 0)
    words = (words or []) if prompt is None else [prompt]
    reads_stdin = "-" in words or "-" in map(
        str, (request.schema, request.grammar, system.system_file)
    )
    if words and not reads_stdin and _has_unread_input():
        notice("Piped input is not read: add a - to the prompt for it, or use `mlxrt run`.")
    text = _read_prompt(words)
    with slot:
        answer(slot.open(model), text, system_prompt, options)


def answer(opened: Opened, prompt: str, system: str | None, given: dict[str, Any]) -> None:
    from mlxrt.api.messages import with_system
    from mlxrt.api.options import Options

    backend = opened.backend
    raw = given.get("raw", False)
    watched = sys.stderr.isatty()
    messages = with_system(prompt, opened.system_under(system, raw=raw), raw=raw)
    options = with_defaults({"return_progress": watched}, given, opened.defaults_under(given))
    [stream] = backend.submit([messages], Options.of(options))
    reply = show(stream, PlainWriter(sys.stdout))
    summarise(reply, backend, options.get("max_tokens"))
    if watched:
        notice(describe_sampling(backend, options))
