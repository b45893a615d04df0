"""Batch files: each line is a request, and each result is written as it finishes."""

import json
import math
import re
import sys
from collections.abc import Generator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlxrt.cli.files import check_decoded, parse_object, read_leniently
from mlxrt.cli.terminal import complain, notice, write
from mlxrt.errors import InvalidArgument, MlxrtError

if TYPE_CHECKING:
    from mlxrt.api.backend import Backend
    from mlxrt.api.reply import Reply
    from mlxrt.api.stream import Stream

IN_FLIGHT = 64
_CONSTRAINTS = ("schema", "regex", "grammar", "choices")
_TOKEN_ID = re.compile(r"[0-9]{1,18}")
Record = dict[str, Any]


@dataclass(frozen=True)
class Line:
    number: int
    text: str
    is_json: bool

    def fields(self) -> Record:
        check_decoded(self.text, "the line")
        fields = parse_object(self.text, "the line") if self.is_json else {"prompt": self.text}
        if isinstance(label := fields.get("id"), float) and not math.isfinite(label):
            raise InvalidArgument(f"id is {label}, which a JSON result cannot hold")
        # Exported tables write null for an empty cell, and then 4.0 for 4 in that column.
        return {
            name: int(value) if isinstance(value, float) and value.is_integer() else value
            for name, value in fields.items()
            if value is not None
        }


def read_lines(path: Path) -> list[Line]:
    all_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json")
    # Files joined end to end have a byte order mark at each seam, and DOS ends one with Ctrl-Z.
    texts = (text.strip("\ufeff\x1a").strip() for text in read_leniently(path).split("\n"))
    lines = [
        Line(number, text, all_json or text.startswith("{"))
        for number, text in enumerate(texts, 1)
        if text
    ]
    if not lines:
        raise InvalidArgument(f"{path} holds no prompts")
    return lines


def with_system(prompt: Any, system: str | None, *, raw: bool) -> Any:
    """The prompt under a system message, unless it has its own."""
    if system is None:
        return prompt
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if raw or not (isinstance(messages, list) and messages and isinstance(messages[0], dict)):
        raise InvalidArgument("a system prompt needs text or messages, and no --raw")
    if messages[0].get("role") in ("system", "developer"):
        return messages
    return [{"role": "system", "content": system}, *messages]


def _start(backend: "Backend", fields: Record, system: str | None, defaults: Record) -> "Stream":
    from mlxrt.api.options import Options

    if ("prompt" in fields) == ("messages" in fields):
        raise InvalidArgument('the line needs either "prompt" or "messages"')
    prompt = fields.pop("prompt" if "prompt" in fields else "messages")
    if isinstance(biases := fields.get("logit_bias"), dict):  # JSON's keys are always strings.
        fields["logit_bias"] = {
            int(k) if _TOKEN_ID.fullmatch(k) else k: v for k, v in biases.items()
        }
    if not isinstance(system := fields.pop("system", system), str | None):
        raise InvalidArgument("system must be a string")
    if any(name in fields for name in _CONSTRAINTS):
        defaults = defaults | dict.fromkeys(_CONSTRAINTS)
    options = defaults | fields
    return backend.submit([with_system(prompt, system, raw=options["raw"])], Options.of(options))[0]


def _describe(reply: "Reply") -> Record:
    record: Record = {"text": reply.text, "finish_reason": reply.finish_reason}
    extras = {
        "reasoning": reply.reasoning,
        "tool_calls": [call.to_message() for call in reply.tool_calls],
        "logprobs": [entry and asdict(entry) for entry in reply.logprobs or ()],
        "prompt_logprobs": [entry and asdict(entry) for entry in reply.prompt_logprobs or ()],
    }
    record |= {name: value for name, value in extras.items() if value}
    return record | {"usage": asdict(reply.usage)}


def _results(
    backend: "Backend", lines: list[Line], system: str | None, defaults: Record
) -> Generator[Record]:
    waiting = lines[::-1]
    running: dict[Future[Reply], tuple[Record, Stream]] = {}
    with ThreadPoolExecutor(IN_FLIGHT) as pool:
        try:
            while waiting or running:
                if waiting and len(running) < IN_FLIGHT:
                    line = waiting.pop()
                    record: Record = {"line": line.number}
                    try:
                        fields = line.fields()
                        record |= {"id": fields.pop("id")} if "id" in fields else {}
                        stream = _start(backend, fields, system, defaults)
                        running[pool.submit(stream.result)] = record, stream
                    except MlxrtError as error:
                        yield record | {"error": str(error)}
                has_room = bool(waiting) and len(running) < IN_FLIGHT
                for future in wait(running, 0 if has_room else None, FIRST_COMPLETED).done:
                    record, _ = running.pop(future)
                    try:
                        yield record | _describe(future.result())
                    except MlxrtError as error:
                        yield record | {"error": str(error)}
        finally:
            for _, stream in running.values():
                stream.close()


def _show_progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\x1b[2K{text}", end="", file=sys.stderr, flush=True)


def run(backend: "Backend", lines: list[Line], system: str | None, defaults: Record) -> int:
    """Write a JSON line for each request, and return how many failed."""
    failed = cut = 0
    _show_progress(f"0/{len(lines)} lines")
    with closing(_results(backend, lines, system, defaults)) as records:
        for done, record in enumerate(records, 1):
            _show_progress("")
            write(sys.stdout, json.dumps(record, ensure_ascii=False, default=list) + "\n")
            cut += record.get("finish_reason") == "length"
            if "error" in record:
                failed += 1
                complain(f"line {record['line']}: {record['error']}")
            _show_progress(f"{done}/{len(lines)} lines")
    _show_progress("")
    notice(f"{len(lines) - failed}/{len(lines)} lines answered, {cut} cut by a token limit.")
    return failed
