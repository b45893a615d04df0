"""`mlxrt run`: `chat` or `generate`, as Ollama's users would type it."""

import sys
from inspect import unwrap
from typing import Annotated

from typer import Argument

from mlxrt.cli.commands.chat import chat
from mlxrt.cli.commands.generate import answer
from mlxrt.cli.completion import model_names
from mlxrt.cli.opening import ModelSlot, ServerFlags
from mlxrt.cli.options import LoadFlags, SamplingFlags, SystemFlags, with_flag_groups
from mlxrt.errors import InvalidArgument
from mlxrt.system.text_files import STDIN, read_text


@with_flag_groups
def run(
    *,
    model: Annotated[
        str,
        Argument(
            help="A model, or a unique part of a downloaded one's name.", autocompletion=model_names
        ),
    ],
    words: Annotated[
        list[str] | None, Argument(metavar="PROMPT", help="Piped input goes before it.")
    ] = None,
    system: SystemFlags,
    sampling: SamplingFlags,
    where: ServerFlags,
    loading: LoadFlags,
) -> None:
    """Talk to a model or, given a prompt or piped input, answer once."""
    parts = [" ".join(words or [])]
    if not sys.stdin.isatty():
        parts.insert(0, read_text(STDIN).rstrip("\n"))
    elif not words:
        unwrap(chat)(model=model, system=system, sampling=sampling, where=where, loading=loading)
        return
    if not (prompt := "\n\n".join(filter(None, parts))).strip():
        raise InvalidArgument("the prompt is empty")
    system_prompt = system.read()
    options = sampling.keywords()
    with ModelSlot(where, loading) as slot:
        answer(slot.open(model), prompt, system_prompt, options)
