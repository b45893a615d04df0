"""The flags of `mlxrt serve` itself, which are also the keys under `[serve]` in the settings."""

from dataclasses import dataclass
from typing import Annotated

import typer

from mlxrt.cli.completion import model_names


def _duration(text: str) -> float:
    from mlxrt.server.durations import seconds

    try:
        return seconds(text)
    except ValueError as error:
        raise typer.BadParameter(f"{text!r} {error}") from None


@dataclass(frozen=True)
class ServeFlags:
    models: Annotated[
        list[str] | None,
        typer.Option(
            "--model",
            "-m",
            help="A Hugging Face id, a folder or a part of a name. Repeat it for several.",
            metavar="<model>",
            autocompletion=model_names,
        ),
    ] = None
    cached_models: Annotated[
        bool,
        typer.Option("--cached-models", help="Also offer what was pulled, and your model_dirs."),
    ] = False
    default_model: Annotated[
        str | None, typer.Option(help="The served model that unknown names reach.")
    ] = None
    idle_unload: Annotated[
        float | None,
        typer.Option(
            help="Unload a model after this long unused, like 300 or 5m.",
            parser=_duration,
            metavar="<duration>",
        ),
    ] = None
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1"
    port: Annotated[int, typer.Option(help="0 picks a free one.", min=0, max=65535)] = 8080
    api_key: Annotated[
        str | None,
        typer.Option(
            help="The key that clients must send.", envvar="MLXRT_API_KEY", show_default=False
        ),
    ] = None
    no_api_key: Annotated[
        bool, typer.Option("--no-api-key", help="Serve the network without a key.")
    ] = False
    allow_origin: Annotated[
        list[str] | None,
        typer.Option(
            help="A web origin that may call, like https://app.example or vscode-webview://*. "
            "Repeatable.",
            metavar="<origin>",
        ),
    ] = None
    allow_host: Annotated[
        list[str] | None,
        typer.Option(
            help="Another Host that a loopback server answers to. Repeatable.", metavar="<host>"
        ),
    ] = None
    show_schema: Annotated[
        bool | None,
        typer.Option(help="Put a response format's schema in the prompt. Unset: if described."),
    ] = None
