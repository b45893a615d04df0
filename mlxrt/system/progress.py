"""A progress bar on stderr that leaves no trace, and shows only on a terminal."""

import sys
from functools import cached_property
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress


class Bar:
    def __init__(self, verb: str, unit: str) -> None:
        self.is_shown = False
        self._verb = verb
        self._unit = unit

    def show(self, done: int, total: int) -> None:
        if not sys.stderr.isatty():
            return
        progress = self._progress
        if not progress.tasks:
            progress.add_task(self._verb, total=total, completed=done)
        progress.update(progress.task_ids[0], completed=done, refresh=True)
        progress.start()
        self.is_shown = True

    def hide(self) -> None:
        """Call it before anything else is written."""
        if self.is_shown:
            self._progress.stop()
            self.is_shown = False

    @cached_property
    def _progress(self) -> "Progress":
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TimeRemainingColumn

        return Progress(
            "{task.description}",
            BarColumn(24),
            "{task.completed:,}/{task.total:,} " + self._unit,
            TimeRemainingColumn(compact=True),
            console=Console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
