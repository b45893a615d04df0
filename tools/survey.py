"""Survey a folder of chat templates: does a tool loop work on each?

Run it with `python tools/survey.py FOLDER`. Each `*.jinja` that mentions tools is put on a
byte-level tokenizer, and judged against what transformers renders with it:

  loop     a two-round tool loop loses no message, argument, reasoning or link to a result
  schema   every field, type, enum and description of a pydantic schema reaches the model
  call     the template's own rendering of calls reads back as those calls, and no markup
  prefix   each turn's tokens extend the last turn's, wherever the template's own rendering does

It exits non-zero if a template fails for any reason but a defect of its own.
"""

import argparse
import json
import re
import sys
from itertools import pairwise, product, takewhile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from mlxrt.errors import MlxrtError
from tests.text.support import LIMIT, call, codec_for, read, rendered, says, tool

PIECE = re.compile(r"<[^<>\n]+>|\[/?[A-Z_]+\]|\w+|.", re.DOTALL)
TEXT = {"type": "string", "description": "Some text."}
TOOLS = [
    tool("save", ["text"], count={"type": "integer", "description": "How many."}, text=TEXT),
    tool("look-up", ["text"], text=TEXT),
]
CALLS = (
    ("save", {"count": 3, "text": "if a < b:\n    say(\"é\", '\\d')"}),
    ("look-up", {"text": "1.10"}),
)
LOOP = [
    says("system", "zSystem"),
    says("user", "zQuestion"),
    says(
        "assistant",
        "zText",
        reasoning_content="zThought",
        tool_calls=[call("save", {"text": "zFirst"}, "id_a"), call("look-up", {"text": "zSecond"})],
    ),
    says("tool", "zSaved", tool_call_id="id_a"),
    says("tool", "zFound", tool_call_id="call_1"),
    says("assistant", "", tool_calls=[call("save", {"text": "zThird"})]),
    says("tool", "zSavedAgain", tool_call_id="call_1"),
    says("assistant", "zAnswer"),
    says("user", "zThanks"),
]
THINKING = dict.fromkeys(("reasoning_content", "thinking", "tool_plan"), "zThought") | {
    "content": ""
}
TURNS = (2, 5, 7, 9)  # the lengths at which the model is asked
RICH = tool(
    "book",
    ["zGuest"],
    zGuest={"$ref": "#/$defs/Guest"},
    zRoom={"anyOf": [{"$ref": "#/$defs/Room"}, {"type": "null"}], "default": None},
    zNote={"type": ["string", "null"], "description": "zAboutNote", "maxLength": 7001},
    zFloor={"type": "integer", "enum": [7002, 7003], "default": 7002},
    zWhen={"anyOf": [{"type": "string", "format": "zDate"}, {"type": "boolean"}]},
    zOthers={"type": "array", "items": {"$ref": "#/$defs/Pet"}},
    description={"type": "string", "description": "zAboutDescription"},
)
RICH["function"]["parameters"]["$defs"] = {
    "Room": {"type": "string", "enum": ["zSingle", "zDouble"]},
    "Guest": {"type": "object", "properties": {"zName": TEXT | {"description": "zAboutName"}}},
    "Pet": {"type": "object", "properties": {"zKind": {"type": "string", "enum": ["zCat"]}}},
}


class Defect(Exception):
    """The template itself cannot do it."""


def own_rendering(codec, messages, word, **options):
    """What transformers renders, given the messages in the first spelling that shows `word`."""
    problem = "it writes no calls"
    for tools, spell in product((TOOLS, None), (dict, json.dumps)):
        spelt = json.loads(json.dumps(messages))
        for message in spelt:
            for one in message.get("tool_calls", ()):
                one["id"] = one["id"].replace("_", "").ljust(9, "0")
                one["function"]["arguments"] = spell(one["function"]["arguments"])
            if message["role"] == "tool":
                message["tool_call_id"] = message["tool_call_id"].replace("_", "").ljust(9, "0")
        try:
            text = codec.hf_tokenizer.apply_chat_template(
                spelt, tools=tools, tokenize=False, functions="", datetime="", **options
            )
        except Exception as error:
            problem = f"it raises: {error}"
            continue
        if word in text and "{'count'" not in text:
            return text
        problem = "it writes no calls"
    raise Defect(problem)


def missing(text, source):
    return [word for word in re.findall(r"\bz[A-Z]\w+|700\d", str(source)) if word not in text]


def check_loop(codec):
    faults = []
    for length in TURNS:
        text = rendered(codec, LOOP[:length], tools=TOOLS)
        lost = missing(text, LOOP[:length])
        try:  # Many templates drop older reasoning on purpose.
            own_rendering(
                codec, [*LOOP[:2], LOOP[2] | THINKING, *LOOP[3:length]][:length], "zThought"
            )
        except Defect:
            lost = [word for word in lost if word != "zThought"]
        faults += [f"loses {word}" for word in lost]
        if text.count("id_a") == 1 and re.search(r"save\W\d", text):
            faults.append("a result's id is not its call's")
    return faults


def check_schema(codec):
    text = rendered(codec, "Go.", tools=[RICH])
    types = [] if re.search("bool", text.partition("zNote")[2], re.I) else ["a type"]
    return [f"hides {word}" for word in [*missing(text, RICH), *types]]


def check_call(codec):
    question = [says("user", "zQuestion")]
    cue = own_rendering(codec, question, "zQuestion", add_generation_prompt=True)
    plain = own_rendering(codec, [*question, says("assistant", "zAnswer"), *question], "zAnswer")
    prompt = codec.prompt(question, limit=LIMIT, tools=TOOLS)
    faults = []
    for calls in (CALLS[:1], CALLS):
        written = [call(*one, f"call_{i}") for i, one in enumerate(calls)]
        reply = says("assistant", "", tool_calls=written)
        try:
            whole = own_rendering(codec, [*question, reply], "1.10" if calls == CALLS else "if a")
        except Defect:
            if calls == CALLS:  # It takes one call a turn.
                break
            raise
        text, thinking = reply_in(codec, whole, cue), prompt.layout.thinking
        if prompt.layout.thought == "open" and thinking.close not in text:
            text = thinking.close + text
        got = read(prompt, text)
        if got.calls != calls:
            faults.append(f"reads {got.calls} for its own calls")
        elif stray := set(PIECE.findall(got.text)) - set(PIECE.findall(plain)):
            faults.append(f"leaves {sorted(stray)} in the text")
    return faults


def reply_in(codec, whole, cue):
    """From where a rendering leaves the generation prompt to the token that ends the turn."""
    ours, theirs = (PIECE.findall(text.partition("zQuestion")[2]) for text in (whole, cue))
    shared = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(ours, theirs, strict=False))))
    reply = "".join(ours[shared:])
    ends = [reply.find(codec.decode([end]), reply.find("if a")) for end in codec.end_tokens]
    return reply[: min((at for at in ends if at > 0), default=None)]


def check_prefix(codec):
    faults = []
    for before, after in pairwise(TURNS):
        try:
            short, long = (own_rendering(codec, LOOP[:n], "zQuestion") for n in (before, after))
        except Defect:
            continue
        first, second = (codec.prompt(LOOP[:n], limit=LIMIT, tools=TOOLS) for n in (before, after))
        kept = first.tokens[: first.boundaries[-1] if first.boundaries else None]
        if "zSystem" in short and long.startswith(short) and second.tokens[: len(kept)] != kept:
            faults.append(f"rewrites the first {before} messages")
    return faults


CHECKS = {"loop": check_loop, "schema": check_schema, "call": check_call, "prefix": check_prefix}


def survey(source):
    """Our faults on a template, and its own defects."""
    codec = codec_for(source)
    faults, errors, defects = [], [], []
    for name, check in CHECKS.items():
        try:
            faults += [f"{name}: {fault}" for fault in dict.fromkeys(check(codec))]
        except Defect as defect:
            defects.append(str(defect))
        except MlxrtError as error:
            errors.append(f"{name}: {error}")
    raises = any(defect.startswith("it raises") for defect in defects)
    return faults + ([] if raises else errors), defects


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--skip", metavar="WORD", help="leave out files with this in their name")
    options = parser.parse_args()
    verdicts = []
    for path in sorted(options.folder.glob("*.jinja")):
        source = path.read_text(encoding="utf-8")
        skipped = options.skip and options.skip in path.name
        if not skipped and re.search(r"\btools\b|tool_calls", source):
            faults, defects = survey(source)
            verdicts.append("FAIL" if faults else "defect" if defects else "ok")
            print(f"{verdicts[-1]:7}{path.stem}  {'; '.join([*faults, *defects])}"[:300].rstrip())
    if not verdicts:
        parser.error(f"{options.folder} holds no *.jinja template that mentions tools")
    print(
        f"{verdicts.count('ok')} of {len(verdicts)} templates with tools pass; "
        f"{verdicts.count('defect')} have a defect of their own; {verdicts.count('FAIL')} fail"
    )
    return "FAIL" in verdicts


if __name__ == "__main__":
    sys.exit(main())
