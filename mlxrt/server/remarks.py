"""What a reply did not do as it was asked. Its headers and its log line both say so."""

from typing import NamedTuple
from urllib.parse import quote


class Remarks(NamedTuple):
    dropped_turns: int = 0
    truncated_inputs: int = 0
    repeated_replies: int = 0  # that were ended for it
    unenforced: tuple[str, ...] = ()  # keywords of schemas that are not strict
    ignored: tuple[str, ...] = ()  # settings without effect that clients send unasked

    def headers(self) -> list[tuple[bytes, bytes]]:
        said = self._said(", ")
        return [(header_name(name).encode(), text.encode()) for name, text in said.items()]

    def note(self) -> str:
        return "".join(f" {name}={text}" for name, text in self._said(",").items())

    def _said(self, comma: str) -> dict[str, str]:
        said = {}
        for name, value in self._asdict().items():
            words = value if isinstance(value, tuple) else (value,)
            if value:  # A schema's keyword is the client's own text.
                said[name] = comma.join(quote(str(word), safe="$") for word in words)
        return said


def header_name(remark: str) -> str:
    return "mlxrt-" + remark.replace("_", "-")
