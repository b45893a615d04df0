"""An emulated terminal, so that tests see what a person would."""

import functools
import signal
import time

import pexpect
import pyte


class Screen:
    def __init__(self, columns, rows):
        self.emulator = pyte.HistoryScreen(columns, rows, history=100_000)
        self.feed = pyte.Stream(self.emulator).feed

    def lines(self):
        """The scrollback, then the screen."""
        columns = range(self.emulator.columns)
        gone = ["".join(row[x].data for x in columns) for row in self.emulator.history.top]
        return (
            "\n".join(line.rstrip() for line in gone + self.emulator.display).rstrip().split("\n")
        )


class Terminal(Screen):
    def __init__(self, command):
        super().__init__(100, 30)
        # A suite run in the background ignores SIGINT, and its children would inherit that.
        heed_interrupts = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        self.child = pexpect.spawn(
            command[0],
            command[1:],
            dimensions=(30, 100),
            encoding="utf-8",
            preexec_fn=heed_interrupts,
        )
        self.emulator.write_process_input = self.child.send

    @property
    def text(self):
        return "\n".join(self.lines())

    def wait(self, condition):
        deadline = time.monotonic() + 180
        while not condition():
            assert time.monotonic() < deadline, self.text
            try:
                self.feed(self.child.read_nonblocking(65536, timeout=0.2))
            except pexpect.TIMEOUT:
                continue
            except pexpect.EOF:
                raise AssertionError(f"the program ended:\n{self.text}") from None

    def wait_for_prompt(self, after=0):
        self.wait(lambda: len(lines := self.lines()) > after and lines[-1] == ">>>")

    def enter(self, keys):
        """Type at the prompt, press Enter, and return what appears before the next prompt."""
        self.wait_for_prompt()
        before = len(self.lines())
        self.child.send(keys + "\r")
        self.wait_for_prompt(after=before)
        return "\n".join(self.lines()[before:-1])

    def exit_status(self):
        self.child.expect(pexpect.EOF, timeout=60)
        self.child.wait()
        assert self.child.signalstatus is None, self.child.before
        return self.child.exitstatus
