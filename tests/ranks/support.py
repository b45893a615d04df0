"""Ranks on free loopback ports, with the environment that mlx.launch would give them."""

import json
import os
import socket
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests import forks

ROOT = Path(__file__).parents[2]
PATIENCE = 120  # only keeps a fault from hanging


@dataclass
class Rank:
    process: forks.Fork
    out: Path
    err: Path

    def exit_code(self):
        return self.process.wait(PATIENCE)


@contextmanager
def launch(count, module, *arguments):
    """Runs `python -m MODULE ARGUMENTS` on each rank. mlx.launch would hide their exit codes."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        with ExitStack() as held:
            free = [
                held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
            ]
            hosts = [[f"127.0.0.1:{each.getsockname()[1]}"] for each in free]
        (folder / "hosts").write_text(json.dumps(hosts))
        ranks = []
        for rank in range(count):
            out, err = folder / f"{rank}.out", folder / f"{rank}.err"
            process = forks.start(
                [sys.executable, "-m", module, *map(str, arguments)],
                env=os.environ | {"MLX_RANK": str(rank), "MLX_HOSTFILE": str(folder / "hosts")},
                cwd=ROOT,
                stdout=stack.enter_context(out.open("w")),
                stderr=stack.enter_context(err.open("w")),
            )
            stack.callback(process.wait)
            stack.callback(process.kill)
            ranks.append(Rank(process, out, err))
        yield ranks


def script(name, folder, **options):
    """Two ranks that load `folder` with `options`, then run that function of scripts.py."""
    return launch(2, "tests.ranks.scripts", name, folder, json.dumps(options, default=str))


def result_of(name, folder, **options):
    with script(name, folder, **options) as (first, second):
        assert (first.exit_code(), second.exit_code()) == (0, 0), (
            first.err.read_text() + second.err.read_text()
        )
        assert not second.out.read_text()
        return json.loads(first.out.read_text())
