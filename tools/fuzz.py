"""Seeded fuzzing of the parsers that mlxrt has of its own.

Run it with `python tools/fuzz.py [TARGET...]`. It exits non-zero if a target finds a fault, and
prints the seed that repeats it.

A target is a `trial`, which takes a random generator, makes up one input and raises if a property
does not hold, and `floods`, which gives jobs whose time must be linear in the size they are given.
"""

import argparse
import functools
import random
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from mlxrt.api.types import ToolCall
from mlxrt.text.formats.families import CALL_FORMATS, THINKING, Layout, Tags
from mlxrt.text.formats.markup import pieces
from tests.engine import fuzzing as stored_files
from tests.server import fuzzing
from tests.text.made_up import SYNTAXES
from tests.text.support import ARGUMENTS, LIMIT, TOOLS, Read, codec_for, read

FLOOD_SIZE = 4000
GROWTH = 4
SLACK = 2.5  # A quadratic job takes GROWTH times longer than a linear one would.


class Target(NamedTuple):
    trial: Callable
    floods: Callable = dict


def damaged(rng, text, spare):
    """`text` with a few runs of it removed, doubled, or replaced by one of `spare`."""
    for _ in range(rng.randrange(4)):
        start = rng.randrange(len(text) + 1)
        end = start + rng.choice([0, 0, 1, rng.randrange(20), rng.randrange(len(text) + 1)])
        text = (
            text[:start]
            + rng.choice(["", text[start:end] * 2, *rng.choices(spare, k=3)])
            + text[end:]
        )
    return text


def split(rng, text):
    cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(1, len(text) + 2)))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


# Tool calls

SCHEMAS = {one["function"]["name"]: one["function"]["parameters"] for one in TOOLS}
NOISE = [
    *"\"'\\`{}[](),:=<>\n \0é",
    "\\u",
    "\\ud83d",
    "```\n",
    "1e999",
    "True",
    " " * 450,
    "[" * 1500,
]


@functools.cache
def call_formats():
    prompts = {
        name: codec_for(text).prompt("Go.", limit=LIMIT, tools=TOOLS)
        for name, text in SYNTAXES.items()
    }
    return CALL_FORMATS | {name: prompt.layout.calls for name, prompt in prompts.items()}


def reading(layout, parts, **options):
    return read(SimpleNamespace(layout=layout), parts, **options)


def tool_call_trial(rng):
    """A call reads back. A damaged one never raises, and reads the same however it is split."""
    calls = rng.choice(list(call_formats().values()))
    layout = Layout(calls=calls, tools=SCHEMAS)
    code = "".join(rng.choices([*"\"'\\{}[](),:=<> \nab", "é"], k=rng.randrange(12)))
    arguments = ARGUMENTS | {"code": code}
    text = calls.write([ToolCall("", "edit", arguments)])
    assert reading(layout, split(rng, text)) == Read("", "", (("edit", arguments),)), text

    thinking = rng.choice([None, *THINKING])
    layout = replace(
        layout,
        thinking=thinking,
        thought=rng.choice(["open", "possible", "closed", "closed"]),
        must_call=rng.random() < 0.1,
    )
    other = rng.choice([calls, *calls.siblings]).write([ToolCall("", "clock", {})] * 2)
    markers = [thinking.open, thinking.close, *thinking.headers] if thinking else []
    parts = rng.choices([text, text, other, "Say ", "So.\n", *markers], k=rng.randrange(1, 5))
    text = damaged(rng, "".join(parts), [*NOISE, *markers, *pieces(text)])
    options = {"cut": rng.random() < 0.3, "constrained": rng.random() < 0.1}
    whole = reading(layout, [text], **options)
    for parts in (text, split(rng, text)):
        assert reading(layout, parts, **options) == whole, (text, options, layout)


def tool_call_floods():
    """Replies that repeat one piece of markup: in the open, in a thought, or inside a value."""

    def job(layout, start, unit, size):
        text = start + unit * (size // len(unit))
        reading(layout, [text])
        reading(layout, [text[at : at + 4] for at in range(0, len(text), 4)])

    jobs = {}
    for name, calls in call_formats().items():
        call = calls.write([ToolCall("", "edit", {"code": "VALUE"})])
        opened, _, rest = call.partition("VALUE")
        layout = Layout(calls=calls, tools=SCHEMAS)
        thought = replace(layout, thinking=THINKING[-1], thought="open")
        tag = calls.arguments.close if isinstance(calls.arguments, Tags) else '" '
        for unit in (call, opened, calls.starts[0], f"Say {call}"):
            jobs[f"{name}: {unit!r}"] = functools.partial(job, layout, "", unit)
        for unit in (rest, tag, " ", "\\"):
            jobs[f"{name}, in a value: {unit!r}"] = functools.partial(job, layout, opened, unit)
        jobs[f"{name}, in a thought"] = functools.partial(job, thought, "", call + " Hm.")
    return jobs


TARGETS = {
    "tool-calls": Target(tool_call_trial, tool_call_floods),
    "bodies": Target(fuzzing.trial, fuzzing.floods),
    "stored-files": Target(stored_files.trial),
}


def run(name, seed, rounds):
    """The faults in `rounds` trials, each with the seed that gives it in one."""
    faults = []
    for one in range(seed, seed + rounds):
        try:
            TARGETS[name].trial(random.Random(one))
        except Exception:
            faults.append(f"{name}, seed {one}: {traceback.format_exc(limit=-1)[-2000:]}")
    return faults


def seconds(job, size):
    start = time.process_time()
    job(size)
    return time.process_time() - start


def superlinear(name):
    """The floods whose CPU time outgrows their size, and does so again at ten times that."""
    return [
        f"{name}: time is not linear for {label}"
        for label, job in TARGETS[name].floods().items()
        if all(
            seconds(job, GROWTH * size) > SLACK * GROWTH * seconds(job, size)
            for size in (FLOOD_SIZE, 10 * FLOOD_SIZE)
        )
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=5000)
    parser.add_argument("--no-floods", action="store_true", help="leave out the timed jobs")
    options = parser.parse_args()
    if unknown := set(options.targets) - TARGETS.keys():
        parser.error(f"no target is named {min(unknown)}")
    faults = []
    for name in options.targets or TARGETS:
        faults += run(name, options.seed, options.rounds)
        faults += [] if options.no_floods else superlinear(name)
    print(*faults[:10], f"{len(faults)} faults in {options.rounds} rounds a target", sep="\n")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
