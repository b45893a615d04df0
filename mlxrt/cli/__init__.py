"""The `mlxrt` command. Commands import the runtime only when they run, so `--help` is quick."""

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from mlxrt.cli.terminal import complain
from mlxrt.errors import MlxrtError

# Plain help: the boxed kind cuts long flag names short on 80 columns.
app = typer.Typer(
    add_completion=False,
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
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Run language models on MLX, many conversations in one forward pass."""


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        app(arguments, prog_name="mlxrt")
    except (MlxrtError, OSError) as error:
        complain(error)
        sys.exit(1)
