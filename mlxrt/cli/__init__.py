"""The `mlxrt` command. Commands import the runtime only when they run, so `--help` is quick."""

import io
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

from mlxrt.cli import settings
from mlxrt.cli.commands.bench import bench
from mlxrt.cli.commands.chat import chat
from mlxrt.cli.commands.doctor import doctor
from mlxrt.cli.commands.generate import generate
from mlxrt.cli.commands.launch import launch
from mlxrt.cli.commands.models import models, rm, show
from mlxrt.cli.commands.pull import pull
from mlxrt.cli.commands.run import run
from mlxrt.cli.commands.serve import serve
from mlxrt.cli.commands.servers import ps, stop
from mlxrt.cli.help import InSections
from mlxrt.errors import MlxrtError
from mlxrt.system.terminal import complain

# Plain help: the boxed kind cuts long flag names short on 80 columns.
app = typer.Typer(
    context_settings={"help_option_names": ["-h", "--help"], "obj": settings.other_names},
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"mlxrt {version('mlxrt')}")
        raise typer.Exit


@app.callback()
def _root(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Run language models on MLX, many conversations in one forward pass."""
    if context.invoked_subcommand == "serve":
        context.default_map = {"serve": settings.read().serve}


app.command(cls=InSections)(chat)
app.command(cls=InSections)(generate)
app.command(cls=InSections)(run)
app.command(cls=InSections)(serve)
app.command(context_settings={"ignore_unknown_options": True})(launch)
app.command()(ps)
app.command()(stop)
app.command()(pull)
app.command()(models)
app.command("list", help="The same as models.")(models)
app.command()(show)
app.command()(rm)
app.command()(bench)
app.command(cls=InSections)(doctor)


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A narrow locale must not end a reply.
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: complain(f"warning: {message}")
            app(arguments, prog_name="mlxrt")
    except (MlxrtError, OSError) as error:
        complain(error)
        sys.exit(1)
