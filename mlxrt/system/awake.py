"""Keeps a Mac from idle sleep, which work alone does not. The display and the lid act as ever."""

import os
import platform
import subprocess
from contextlib import suppress

CAFFEINATE = "/usr/bin/caffeinate"


class Wakefulness:
    """caffeinate holds the assertion, and ends with this process however that ends."""

    def __init__(self) -> None:
        self._holder: subprocess.Popen[bytes] | None = None

    def hold(self) -> None:
        if self._holder is None and platform.system() == "Darwin":
            command = [CAFFEINATE, "-i", "-w", str(os.getpid())]
            quiet = subprocess.DEVNULL
            with suppress(OSError):
                # Without close_fds it is spawned, and this large process is not forked.
                self._holder = subprocess.Popen(
                    command, stdin=quiet, stdout=quiet, stderr=quiet, close_fds=False
                )

    def release(self) -> None:
        if self._holder is not None:
            self._holder.kill()
            self._holder.wait()
            self._holder = None

    def __enter__(self) -> None:
        self.hold()

    def __exit__(self, *_: object) -> None:
        self.release()
