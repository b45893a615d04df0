"""The real command, with real models in a real worker process."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.polling import until
from tests.server import wire
from tests.server.process import REAL, has_ended, serve


def test_the_app_needs_no_mlx():
    program = (
        "import sys, mlxrt.cli, mlxrt.server.run, mlxrt.worker.supervisor\n"
        "sys.exit(str({'mlx', 'mlx_lm', 'transformers'} & set(sys.modules) or '') or 0)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_sixteen_streams_end_when_the_worker_is_killed_and_the_next_is_served(checkpoint):
    model = checkpoint(max_position_embeddings=2**17)
    with serve("--model", model, launcher=REAL) as server, ThreadPoolExecutor(16) as threads:

        def endless(path):
            request = wire.body(path, "hello", 10**6, stream=True, ignore_eos=True)
            return wire.error_of(path, wire.events_of(server.http.post(path, json=request))[-1])

        before, errors = wire.ask(server, wire.CHAT), threads.map(endless, (wire.PATHS * 3)[:16])
        until(lambda: sum(step["decode_rows"] == 16 for step in server.stats()["recent"]) > 5)
        server.worker().kill()
        assert all("signal 9" in error for error in errors)
        assert server.http.get("/health").json()["status"] == "ok"
        assert wire.ask(server, wire.CHAT) == before
        second = server.worker().pid
        assert "Traceback" not in server.log
    assert server.process.returncode == 0 and has_ended(second)
