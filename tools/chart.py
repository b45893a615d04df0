"""Draw the ratios of benchmarks: `python tools/chart.py bench.json [more.json] > bench.svg`."""

import argparse
import json
import math
import sys
from collections.abc import Callable, Iterator
from html import escape
from typing import Any

WIDTH, LEFT, RIGHT, TOP, ROW = 900, 440, 830, 76, 22
# The chart has its own background, so it is legible even where the page's theme differs.
STYLE = """
svg { --paper: #fff; --ink: #1f2328; --dim: #59636e; --grid: #dfe3e8; --up: #4c9be8; --down: #e8964c;
  font: 12px system-ui, sans-serif }
@media (prefers-color-scheme: dark) {
  svg { --paper: #0d1117; --ink: #e6edf3; --dim: #9da7b3; --grid: #2a313c; --up: #2f74c0; --down: #b5651d }
}
text { fill: var(--ink) } .dim { fill: var(--dim) } .paper { fill: var(--paper) }
.up { fill: var(--up) } .down { fill: var(--down) }
.grid { stroke: var(--grid) } .ink { stroke: var(--ink); fill: none }
"""  # noqa: E501


def chart(title: str, rows: list[dict[str, Any]]) -> str:
    ends = [math.log2(end) for row in rows for end in row["spread"]]
    low, high = min(math.floor(min(ends)), -1), max(math.ceil(max(ends)), 1)

    def place(ratio: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (math.log2(ratio) - low) / (high - low), 1)

    bottom = TOP + ROW * len(rows)
    runs = " or ".join(map(str, sorted({len(row["subject_samples"]) for row in rows})))
    legend = (
        f"Above 1 is better for mlxrt. Bars are medians of {runs} paired runs, "
        "whiskers their range. Log scale."
    )
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 12}" '
        f'width="{WIDTH}" role="img"><title>{escape(title)}</title><style>{STYLE}</style>',
        '<rect class="paper" width="100%" height="100%" rx="6"/>',
        _text(16, 24, title, 'font-weight="600" font-size="14"'),
        _text(16, 43, legend, 'class="dim"'),
    ]
    for power in range(low, high + 1):
        x, kind = place(2**power), "grid" if power else "ink"
        parts.append(f'<path class="{kind}" d="M{x} {TOP - 2}V{bottom}"/>')
        parts.append(_text(x, TOP - 8, f"{2**power:g}x", 'class="dim" text-anchor="middle"'))
    for index, row in enumerate(rows):
        parts += _bar(row, TOP + ROW * index + ROW // 2, place)
    return "\n".join([*parts, "</svg>\n"])


def _title(report: dict[str, Any]) -> str:
    machine = report["machine"]
    return f"{report['model']}, {report['dtype']}, on {machine['device']} ({machine['backend']})"


def _bar(row: dict[str, Any], y: int, place: Callable[[float], float]) -> Iterator[str]:
    start, end = sorted([place(1), place(row["ratio"])])
    low, high = map(place, row["spread"])
    kind = "up" if row["ratio"] >= 1 else "down"
    yield _text(16, y + 4, row["workload"], 'font-weight="600"')
    yield _text(150, y + 4, f"{row['figure']}, against {row['baseline']}", 'class="dim"')
    yield f'<rect class="{kind}" x="{start}" y="{y - 7}" width="{end - start:.1f}" height="14"/>'
    yield f'<path class="ink" d="M{low} {y - 3}v6m0 -3H{high}m0 -3v6"/>'
    yield _text(WIDTH - 12, y + 4, f"{row['ratio']:.2f}x", 'text-anchor="end"')


def _text(x: float, y: float, text: str, attributes: str) -> str:
    return f'<text x="{x}" y="{y}" {attributes}>{escape(text)}</text>'


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "reports", nargs="+", type=argparse.FileType(), help="from `mlxrt bench --json`, or -"
    )
    try:
        reports = [json.load(file) for file in parser.parse_args().reports]
        if any(report["format"] != 1 or not report["results"] for report in reports):
            raise ValueError("it must be of format 1, and hold results")
        if len(titles := sorted(set(map(_title, reports)))) > 1:
            parser.error(f"one chart shows one model on one device, not {' and '.join(titles)}")
        rows = [row for report in reports for row in report["results"]]
        sys.stdout.buffer.write(chart(titles[0], rows).encode())
    except (ValueError, LookupError, TypeError) as error:
        parser.error(f"this is not a report from `mlxrt bench --json`: {error}")


if __name__ == "__main__":
    main()
