"""`mlxrt bench`: mlxrt beside mlx-lm, on this machine."""

import json
import math
import sys
from pathlib import Path
from statistics import median
from typing import Annotated, Any

from typer import Exit, Option

from mlxrt.checkpoints.names import in_full
from mlxrt.cli import settings
from mlxrt.cli.options import ModelName
from mlxrt.system.paths import settings_path
from mlxrt.system.terminal import complain, notice, print_table, write

_RUNS = 3
_MINUTES = 30


def bench(
    *,
    model: ModelName = None,
    only: Annotated[
        list[str] | None, Option(help="Run this workload. Repeat it, or use commas, for several.")
    ] = None,
    runs: Annotated[
        int | None,
        Option(help=f"Paired runs of each workload, after a warm-up.  [default: {_RUNS}]", min=1),
    ] = None,
    minutes: Annotated[
        int | None,
        Option(
            help="Fit long contexts to this time, and start no workload after it.  "
            f"[default: {_MINUTES}, but no limit with --only or --runs]",
            min=0,
        ),
    ] = None,
    draft_model: Annotated[
        str | None, Option(help="Also measure drafting with this model.")
    ] = None,
    peer: Annotated[
        str | None,
        Option(help="Compare with the OpenAI-compatible server here instead.", metavar="<url>"),
    ] = None,
    gguf: Annotated[
        Path | None,
        Option(help="Compare servers, with llama-server on these weights too.", metavar="<file>"),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print every sample, as JSON.")] = False,
    list_only: Annotated[bool, Option("--list", help="List the workloads and exit.")] = False,
) -> None:
    """Check mlxrt's tokens against mlx-lm's, measure both, and write a report to share."""
    from mlxrt.bench import check, measure, sharing, tuning, workloads
    from mlxrt.bench.rig import Rig
    from mlxrt.system.device import default_model

    if list_only:
        print_table([(each.name, each.about) for each in workloads.WORKLOADS.values()])
        notice(f"`--only {check.NAME}` will {check.ABOUT}, as a full run does first.")
        notice(f"`--only {tuning.NAME}` will {tuning.ABOUT}, as it does last.")
        return
    names = [name.strip() for given in only or () for name in given.split(",")]
    chosen = workloads.select(
        names, draft_model=draft_model is not None, peer=peer is not None, gguf=gguf is not None
    )
    is_full = not names and peer is None and gguf is None
    if minutes is None and not names and runs is None:
        minutes = _MINUTES
    seconds = math.inf if minutes is None else 60 * minutes
    model = default_model() if model is None else settings.read().resolve(model)
    rig = Rig(model, draft_model, peer, seconds, gguf)
    if minutes:
        notice(f"This takes up to about {minutes} minutes. Ctrl-C keeps what has been measured.")
    checked, tuned = (is_full or name in names for name in (check.NAME, tuning.NAME))
    report = measure.report(rig, chosen, runs or _RUNS, notice, checked=checked, tuned=tuned)
    if as_json:
        write(sys.stdout, json.dumps(report, indent=2) + "\n")
    else:
        _print_report(report)
    for name, reason in report["failures"].items():
        complain(f"{name} failed: {reason}")
    if is_full and not as_json:
        folders = [source.path for source in (rig.source, rig.draft) if source]
        folders += [Path(name) for name in (model, draft_model) if name and Path(name).is_dir()]
        notice(f"The report to share is {sharing.save(report, folders)}")
    if measure.INTERRUPTED in report.get("skipped", {}).values():
        raise Exit(130)
    if report["failures"]:
        raise Exit(1)


def _print_report(report: dict[str, Any]) -> None:
    machine = report["machine"]
    write(
        sys.stdout,
        f"{report['model']}, {report['dtype']}, on {machine['device']} ({machine['backend']}), "
        f"{report['blas']}\n",
    )
    cases = report.get("check")
    if cases:
        write(sys.stdout, "Greedy tokens, against mlx-lm's:\n\n")
        print_table([(case["case"], case["result"], case["detail"]) for case in cases])
        write(sys.stdout, "\n")
    if report["results"]:
        legend = f"Medians of {report['runs']} paired runs. A ratio above 1 is better for mlxrt."
        write(sys.stdout, f"{legend}\n\n")
        header = ("WORKLOAD", "FIGURE", "MLXRT", "OTHER", "RATIO", "SPREAD", "AGAINST")
        print_table([header, *map(_cells, report["results"])])
    if "tier" in report and not report["tier"].startswith(("routed", "hybrid")):
        write(sys.stdout, f"The model runs in a slower tier than most, {report['tier']}\n")
    skipped = report.get("skipped", {})
    for reason in dict.fromkeys(skipped.values()):
        names = ", ".join(name for name in skipped if skipped[name] == reason)
        write(sys.stdout, f"Skipped {names}: {reason}\n")
    tried = report.get("settings")
    if tried:
        _print_settings(tried, report["model"])


def _print_settings(tried: dict[str, Any], model: str) -> None:
    from mlxrt.bench.tuning import as_toml

    write(sys.stdout, "\nSettings, against the defaults. A ratio above 1 is faster.\n\n")
    print_table([(_inline(r["settings"]), r["result"], r["detail"]) for r in tried["trials"]])
    if tried["won"]:
        toml = as_toml(tried["won"], in_full(model))
        write(sys.stdout, f"\n# Add this to {settings_path()}\n{toml}")
    else:
        write(sys.stdout, "\nThe defaults stand.\n")


def _inline(values: dict[str, Any]) -> str:
    return ", ".join(f"{key} = {json.dumps(value)}" for key, value in values.items())


def _cells(row: dict[str, Any]) -> tuple[str, ...]:
    values = (median(row[key]) for key in ("subject_samples", "baseline_samples"))
    drafts = f" ({row['accepted']} of {row['proposed']} drafts accepted)" * bool(row["proposed"])
    return (
        row["workload"],
        row["figure"],
        *(f"{value:{',.0f' if value >= 100 else '#.3g'}} {row['unit']}" for value in values),
        f"{row['ratio']:.2f}",
        "{:.2f}-{:.2f}".format(*row["spread"]) if len(row["subject_samples"]) > 1 else "one run",
        row["baseline"] + drafts,
    )
