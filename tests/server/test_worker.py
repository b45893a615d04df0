"""The real command, with real models in a real worker process."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.engine.support import METAL_ERRORS
from tests.polling import until
from tests.server import wire
from tests.server.process import REAL, has_ended, serve


def test_the_app_needs_no_mlx():
    program = (
        "import sys, mlxrt.cli, mlxrt.server.run, mlxrt.worker.supervisor\n"
        "sys.exit(str({'mlx', 'mlx_lm', 'transformers'} & set(sys.modules) or '') or 0)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_sixteen_replies_go_on_in_a_new_worker_when_theirs_is_killed(checkpoint):
    paths = (wire.PATHS * 3)[:16]
    with serve("--model", checkpoint(), launcher=REAL) as server, ThreadPoolExecutor(16) as threads:

        def ask(number):
            settings = {"temperature": 1, "seed": 7, "frequency_penalty": 0.2, "ignore_eos": True}
            return wire.ask(server, paths[number], "hello", 200, stream=number % 4 > 0, **settings)

        replies = threads.map(ask, range(16))
        until(lambda: sum(step["decode_rows"] > 8 for step in server.stats()["recent"]) > 5)
        server.worker().kill()
        resumed = list(replies)
        assert server.stats()["completion_tokens"] < 16 * 200  # they did not start over
        assert resumed == list(threads.map(ask, range(16)))
        assert server.http.get("/health").json()["status"] == "ok"
        second = server.worker().pid
        assert "Traceback" not in server.log and "signal 9" in server.log
    assert server.process.returncode == 0 and has_ended(second)


IGNORING = """
import os, pathlib
from mlxrt.forward.packed import PackedModel
run, passes, mark = PackedModel.run, [], pathlib.Path(__file__).with_name("has failed")
def ignored(model, *arguments):
    passes.append(1)
    if len(passes) > 40 and (not mark.exists() or mark.read_text() == str(os.getpid())):
        mark.write_text(str(os.getpid()))
        raise RuntimeError({message!r})
    return run(model, *arguments)
PackedModel.run = ignored
"""


def test_a_gpu_that_ignores_the_worker_gets_a_new_one(checkpoint, stock, tmp_path):
    # A spawned worker imports its parent's main file, and so has the stand-in too.
    program = tmp_path / "ignoring.py"
    start = "if __name__ == '__main__':\n    from mlxrt.cli import main\n    main()\n"
    program.write_text("import mlxrt" + IGNORING.format(message=METAL_ERRORS["ignored"]) + start)
    with serve("--model", checkpoint(), launcher=(sys.executable, program), forks=False) as server:
        first = server.worker().pid
        reply = wire.ask(server, wire.COMPLETIONS, "hello", 80, stream=True, speculation="off")
        assert reply == stock("hello", 80)
        assert server.worker().pid != first and "macOS ignores" in server.log
