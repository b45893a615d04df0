"""`mlxrt generate`: one reply, or one for each line of a file."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from mlxrt.cli import batch as batches
from mlxrt.cli.files import STDIN, check_image, parse_object, read_text
from mlxrt.cli.options import LoadFlags, ModelName, SamplingFlags, SystemPrompt, with_flag_groups
from mlxrt.cli.reply import PlainWriter, show, summarise
from mlxrt.errors import InvalidArgument


@dataclass(frozen=True)
class RequestFlags:
    """What a request holds beside its prompt and its sampling."""

    image: Annotated[list[Path] | None, Option(help="An image to show. Repeatable.")] = None
    image_splitting: Annotated[bool | None, Option(help="Off gives one tile an image.")] = None
    schema: Annotated[Path | None, Option(help="A file with the reply's JSON Schema.")] = None
    regex: Annotated[str | None, Option(help="A pattern that the reply must match.")] = None
    grammar: Annotated[Path | None, Option(help="A file with a Lark or GBNF grammar.")] = None
    stop: Annotated[list[str] | None, Option(help="End at this text. Repeatable.")] = None
    raw: Annotated[
        bool, Option("--raw", "--ignore-chat-template", help="Continue the prompt as plain text.")
    ] = False

    def keywords(self) -> dict[str, Any]:
        if sum(flag is not None for flag in (self.schema, self.regex, self.grammar)) > 1:
            raise InvalidArgument("give only one of --schema, --regex and --grammar")
        return {
            "images": [check_image(path) for path in self.image] if self.image else None,
            "image_splitting": self.image_splitting,
            "schema": parse_object(read_text(self.schema), self.schema) if self.schema else None,
            "regex": self.regex,
            "grammar": read_text(self.grammar) if self.grammar else None,
            "stop": self.stop or None,
            "raw": self.raw,
        }


def _read_prompt(words: list[str]) -> str:
    if not words and sys.stdin.isatty():
        raise InvalidArgument("give a prompt as an argument, on stdin or with --batch")
    parts = (read_text(STDIN).removesuffix("\n") if w == "-" else w for w in words or ["-"])
    if not (prompt := " ".join(parts)).strip():
        raise InvalidArgument("the prompt is empty")
    return prompt


@with_flag_groups
def generate(
    *,
    words: Annotated[
        list[str] | None, Argument(metavar="PROMPT", help="With none, or for a -, reads stdin.")
    ] = None,
    model: ModelName = None,
    prompt: Annotated[str | None, Option("--prompt", "-p", help="The same as PROMPT.")] = None,
    system: SystemPrompt = None,
    batch: Annotated[
        Path | None, Option(help="Answer each line of this file: JSON Lines, or plain prompts.")
    ] = None,
    request: RequestFlags,
    sampling: SamplingFlags,
    loading: LoadFlags,
) -> None:
    """Answer one prompt, or a file of them."""
    from mlxrt.api.options import Options

    if bool(words) + (prompt is not None) + (batch is not None) > 1:
        raise InvalidArgument("give only one of PROMPT, --prompt and --batch")
    options = request.keywords() | sampling.keywords()
    if batch is not None:
        lines = batches.read_lines(batch)
        with loading.open(model) as backend:
            failures = batches.run(backend, lines, system, options)
        raise Exit(1 if failures else 0)
    text = _read_prompt((words or []) if prompt is None else [prompt])
    messages = batches.with_system(text, system, raw=request.raw)
    with loading.open(model) as backend:
        options["return_progress"] = sys.stderr.isatty()
        [stream] = backend.submit([messages], Options.of(options))
        reply = show(stream, PlainWriter(sys.stdout))
        summarise(reply, backend.context_length, sampling.max_tokens)
