"""`mlxrt chat`: a conversation at the terminal, or one turn of it from a pipe."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from mlxrt.cli.opening import ModelSlot, ServerFlags
from mlxrt.cli.options import LoadFlags, ModelName, SamplingFlags, SystemFlags, with_flag_groups
from mlxrt.errors import InvalidArgument
from mlxrt.system.terminal import notice
from mlxrt.system.text_files import STDIN, read_text


@with_flag_groups
def chat(
    *,
    model: ModelName = None,
    system: SystemFlags,
    latest: Annotated[bool, Option("--continue", "-c", help="Continue the latest chat.")] = False,
    resume: Annotated[str | None, Option(metavar="<name>", help="Continue a saved chat.")] = None,
    save: Annotated[bool, Option(help="Keep the chat and what you type on disk.")] = True,
    image_splitting: Annotated[bool | None, Option(help="Off gives one tile an image.")] = None,
    sampling: SamplingFlags,
    where: ServerFlags,
    loading: LoadFlags,
) -> None:
    """Talk to a model. With piped input, answer once.

    \b
    mlxrt chat                       the default model
    mlxrt chat -m qwen3              one on disk, by a part of its name
    mlxrt chat -c                    go on with the latest chat
    git diff | mlxrt chat --system "Write a commit message."
    """
    from mlxrt.cli.chat import saved
    from mlxrt.cli.chat.conversation import Conversation

    if latest and resume is not None:
        raise InvalidArgument("give only one of --continue and --resume")
    name = saved.find(resume) if latest or resume is not None else None
    piped = None if sys.stdin.isatty() else read_text(STDIN).removesuffix("\n")
    if piped is not None and not piped.strip():
        raise InvalidArgument("stdin is empty; pipe in a message, or run this in a terminal")
    options = sampling.keywords() | {"image_splitting": image_splitting}
    system_prompt = system.read()
    adapter = saved.AdapterNote()
    if model is None and name is not None:
        model = saved.model_of(name)
        if "adapter" not in loading:
            adapter = saved.adapter_of(name)
        if adapter.flags:
            loading["adapter"] = list(map(Path, adapter.flags))
        if model is not None:
            used = " and ".join([model, *adapter.flags])
            notice(f"Continuing with {used}; --model picks another.")
    with ModelSlot(where, loading) as slot:
        opened = slot.open(model, adapted=adapter.is_servers, offers_drafter=piped is None)
        conversation = Conversation(
            opened.backend, options, autosave=save, markdown=piped is None, slot=slot
        )
        conversation.defaults = opened.defaults_under(options)
        conversation.chat.system = conversation.default_system = opened.system
        if name is not None:
            conversation.open(name)
        if system_prompt is not None:
            conversation.chat.system = system_prompt
        if piped is not None:
            conversation.send(piped)
        else:
            from mlxrt.cli.chat.repl import converse

            converse(conversation)
