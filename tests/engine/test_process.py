"""Forks, exits and interrupts, in a process of their own."""

import subprocess
import sys

from mlxrt.kv.disk.folder import SUFFIX

SCRIPT = """
import atexit, os, signal, sys, threading, warnings

def refusal():
    try:
        model.generate([5, 6], max_tokens=1)
    except mlxrt.ModelClosed as error:
        print(error, flush=True)

atexit.register(refusal)  # before mlxrt's own, so it runs after
import mlxrt

model = mlxrt.load(sys.argv[1], cache_dir=sys.argv[2], progress=False)
endless = {"ignore_eos": True, "speculation": "off"}

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
try:
    model.generate([5, 6], **endless)
except KeyboardInterrupt:
    model.session().close()  # queued behind the cancellation
    print("running:", model.stats().running, flush=True)

warnings.simplefilter("ignore")
if not (child := os.fork()):
    signal.alarm(20)
    atexit._run_exitfuncs()
    os._exit(0)
print("child:", os.waitpid(child, 0)[1], flush=True)

stream = model.stream([7] * 90, **endless)
next(stream)
"""


def test_an_interrupt_cancels_and_neither_a_fork_nor_an_exit_hangs(load, checkpoint, tmp_path):
    command = [sys.executable, "-c", SCRIPT, str(checkpoint()), str(tmp_path)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines() == [
        "running: 0",
        "models do not survive a fork: start processes with the 'spawn' method",
        "child: 0",
        "the interpreter is exiting",
    ]
    assert list(tmp_path.glob(f"*{SUFFIX}"))
    reply = load(checkpoint(), cache_dir=tmp_path).generate([7] * 90, max_tokens=1)
    assert reply.usage.cached_tokens == 89
