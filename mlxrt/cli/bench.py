"""`mlxrt bench`: mlxrt beside mlx-lm, on this machine."""

import json
import sys
from statistics import median
from typing import Annotated, Any

from typer import Exit, Option

from mlxrt.cli.options import ModelName
from mlxrt.cli.terminal import complain, notice, print_table, write


def bench(
    *,
    model: ModelName = None,
    only: Annotated[
        list[str] | None, Option(help="Run this workload. Repeat it, or use commas, for several.")
    ] = None,
    runs: Annotated[int, Option(help="Paired runs of each workload, after a warm-up.", min=1)] = 3,
    draft_model: Annotated[
        str | None, Option(help="Also measure drafting with this model.")
    ] = None,
    peer: Annotated[
        str | None,
        Option(help="Compare with the OpenAI-compatible server here instead.", metavar="<url>"),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print every sample, as JSON.")] = False,
    list_only: Annotated[bool, Option("--list", help="List the workloads and exit.")] = False,
) -> None:
    """Measure mlxrt beside mlx-lm, with the same weights, dtype and BLAS."""
    from mlxrt.bench import measure, workloads
    from mlxrt.bench.rig import Rig
    from mlxrt.loading.device import default_model

    if list_only:
        print_table([(each.name, each.about) for each in workloads.WORKLOADS.values()])
        return
    names = [name.strip() for given in only or () for name in given.split(",")]
    chosen = workloads.select(names, draft_model=draft_model is not None, peer=peer is not None)
    rig = Rig(default_model() if model is None else model, draft_model, peer)
    report = measure.report(rig, chosen, runs, notice)
    if as_json:
        write(sys.stdout, json.dumps(report, indent=2) + "\n")
    else:
        _print_report(report)
    for name, reason in report["failures"].items():
        complain(f"{name} failed: {reason}")
    if report["failures"]:
        raise Exit(1)


def _print_report(report: dict[str, Any]) -> None:
    machine = report["machine"]
    write(
        sys.stdout,
        f"{report['model']}, {report['dtype']}, on {machine['device']} ({machine['backend']}), "
        f"{report['blas']}\nMedians of {report['runs']} paired runs. "
        "A ratio above 1 is better for mlxrt.\n\n",
    )
    header = ("WORKLOAD", "FIGURE", "MLXRT", "OTHER", "RATIO", "SPREAD", "AGAINST")
    print_table([header, *map(_cells, report["results"])])


def _cells(row: dict[str, Any]) -> tuple[str, ...]:
    values = (median(row[key]) for key in ("subject_samples", "baseline_samples"))
    drafts = f" ({row['accepted']} of {row['proposed']} drafts accepted)" * bool(row["proposed"])
    return (
        row["workload"],
        row["figure"],
        *(f"{value:{',.0f' if value >= 100 else '#.3g'}} {row['unit']}" for value in values),
        f"{row['ratio']:.2f}",
        "{:.2f}-{:.2f}".format(*row["spread"]),
        row["baseline"] + drafts,
    )
