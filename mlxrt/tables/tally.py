"""A batch's progress on a terminal, its failures, and its last word."""

from collections.abc import Mapping
from typing import Self

from mlxrt.system.progress import Bar
from mlxrt.system.terminal import complain, notice


class Tally:
    def __init__(self, total: int, unit: str) -> None:
        self.failed = 0
        self._total = total
        self._unit = unit
        self._done = 0
        self._cut = 0
        self._bar = Bar("Answering", unit)

    def add(self, line: int, result: Mapping[str, object]) -> None:
        self._done += 1
        self._cut += result.get("finish_reason") == "length"
        if "error" in result:
            self.failed += 1
            self.hide()
            complain(f"line {line}: {result['error']}")
        self._bar.show(self._done, self._total)

    def hide(self) -> None:
        """Clear the progress, before anything else is written."""
        self._bar.hide()

    def __enter__(self) -> Self:
        self._bar.show(0, self._total)
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self.hide()
        if error is None:
            answered = f"{self._done - self.failed}/{self._total} {self._unit} answered"
            notice(f"{answered}, {self._cut} cut by a token limit.")
