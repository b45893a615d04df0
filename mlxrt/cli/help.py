"""A command's `--help`, with what most people need first and the engine's flags apart."""

from typing import Any

from typer.core import TyperCommand

from mlxrt.cli.options import LoadFlags, SamplingFlags

_EVERYDAY = ("temperature", "max_tokens", "reasoning")
_SECTIONS = ("Arguments", "Options", "Sampling", "Loading and the engine")


def _section(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        return "Arguments"
    if parameter.name in SamplingFlags.flags and parameter.name not in _EVERYDAY:
        return "Sampling"
    return "Loading and the engine" if parameter.name in LoadFlags.flags else "Options"


class InSections(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        for title in _SECTIONS:
            members = (each for each in self.get_params(ctx) if _section(each) == title)
            rows = list(filter(None, (each.get_help_record(ctx) for each in members)))
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)
