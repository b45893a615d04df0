"""A loader that runs no model, so that its worker starts at once. A prompt says how it fails."""

import os
import signal
from pathlib import Path

from mlxrt.api.backend import ModelInfo
from mlxrt.api.loader import Listing, LoaderStatus
from mlxrt.api.reply import Chunk, Reply, Timing, Usage
from mlxrt.api.stream import Mailbox, Stream

LISTING = Listing("scripted", Path(), "none", 100, False, "float32", 0, 0)


class Scripted:
    """The loader and its one backend. A reply is the id of the process that gave it."""

    name, context_length, defaults = "scripted", 100, None
    info = ModelInfo("none", "", "", "float32", None, 0, 0, 0, 10, False, False, True)

    def __init__(self):
        __import__(os.environ.get("SCRIPTED_IMPORT", "os"))
        self._status, self._mailbox = LoaderStatus(), Mailbox()

    def expect(self, ticket, priority):
        pass

    def load(self, listing, options, ticket=None):
        return self

    def status(self):
        has_begun = self._mailbox._sink and not self._mailbox._chunks
        return self._status if has_begun else LoaderStatus()

    def close(self):
        pass

    def encode(self, text):
        return [os.getpid()] if text == "pid" else {}[text]

    def submit(self, prompts, options, n=1, streaming=True, begun=()):
        order, mailbox, pid = prompts[0][0]["content"], Mailbox(), str(os.getpid())
        self._mailbox = mailbox
        if order == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        elif order == "stall":
            self._status = LoaderStatus(seconds_since_progress=999)
        elif order == "fail":
            self._status = LoaderStatus(failure="the device is gone")
        if order in ("stall", "fail") or (order == "run" and not begun[0].tokens):
            mailbox.put(Chunk("a", tokens=(1,)))
        elif order != f"wait in {pid}":
            mailbox.put(Chunk(pid, reply=Reply(pid, [1], "stop", Usage(1, 0, 1), Timing(0, 1))))
        return [Stream(mailbox, 1, lambda: None)]
