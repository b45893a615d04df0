"""Python processes that start at once, as forks of one that has spent the seconds on imports.

A test of what a start imports or prints needs a real start instead.
"""

import atexit
import gc
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
import threading
import time

PRELOADED = ["mlxrt.cli", "mlxrt.server.run", "mlxrt.model", "mlxrt.runtime.loader"]
# These change no import. Processes that differ in any other variable, as ranks do, have different
# parents, and so different hash seeds too.
READ_LATER = ["MLXRT_HOME", "MLX_HOSTFILE", "PYTEST_CURRENT_TEST", "TERM"]

_parents = {}
_asking = threading.Lock()


def start(command, *, stdout, stderr, env=None, cwd=None):
    """`subprocess.Popen` for Python with `-m`, `-c` or `-P SCRIPT`, writing to named files."""
    if sys.platform != "linux":  # Metal does not survive a fork
        return subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, env=env, cwd=cwd
        )
    env = dict(os.environ if env is None else env)
    parent = _parent_for(env)
    request = [command[1:], stdout.name, stderr.name, env, os.path.realpath(cwd or ".")]
    return Fork(parent, _ask(parent, "start", request))


class Fork:
    def __init__(self, parent, pid):
        self._parent, self.pid, self.returncode = parent, pid, None

    def poll(self):
        if self.returncode is None:
            self.returncode = _ask(self._parent, "poll", self.pid)
        return self.returncode

    def wait(self, timeout=float("inf")):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(self.pid, timeout)
            time.sleep(0.02)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _parent_for(env):
    key = frozenset(item for item in env.items() if item[0] not in READ_LATER)
    if key not in _parents:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        _parents[key] = subprocess.Popen([sys.executable, "-P", __file__], env=env, **pipes)
        atexit.register(_parents[key].kill)
    return _parents[key]


def _ask(parent, *question):
    with _asking:
        print(json.dumps(question, default=str), file=parent.stdin, flush=True)
        return json.loads(parent.stdout.readline())


def _answer_until_forked():
    """Returns only in a new child, with what it is to run."""
    for kind, subject in map(json.loads, sys.stdin):
        if kind == "poll":
            ended, status = os.waitpid(subject, os.WNOHANG)
            answer = os.waitstatus_to_exitcode(status) if ended else None
        elif not (answer := os.fork()):
            return subject
        print(json.dumps(answer), flush=True)
    sys.exit()


def _become(command, stdout, stderr, env, cwd):
    for number, path in enumerate([os.devnull, stdout, stderr]):
        os.dup2(os.open(path, os.O_RDWR | os.O_APPEND), number)
    for name in READ_LATER:
        os.environ.pop(name, None)
    os.environ.update(env)
    os.chdir(cwd)
    flag, target, *sys.argv[1:] = command
    if flag == "-P":
        runpy.run_path(target, run_name="__main__")
        return
    sys.path.insert(0, cwd)
    if flag == "-m":
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        exec(target, {"__name__": "__main__"})


if __name__ == "__main__":
    gc.disable()
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    _become(*_answer_until_forked())
