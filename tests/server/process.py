"""A real `mlxrt serve` process on a free loopback port."""

import os
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from mlxrt.system import paths
from tests.forks import start as fork
from tests.polling import until

REAL = (sys.executable, "-m", "mlxrt")
PICKLING = (sys.executable, "-P", str(Path(__file__).with_name("pickling.py")))


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Server:
    def __init__(self, process, log_path, api_key):
        self.process = process
        self.api_key = api_key
        self._log_path = log_path
        self.url = until(self._announced_url)
        self.port = int(self.url.rpartition(":")[2])
        self.headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
        self.http = httpx.Client(
            base_url=self.url, headers=self.headers, timeout=120, trust_env=False
        )

    @property
    def log(self):
        return self._log_path.read_text()

    def worker(self):
        """The worker process, which leads a group of its own, if there is one."""
        for child in psutil.Process(self.process.pid).children():
            with suppress(ProcessLookupError):
                if os.getpgid(child.pid) == child.pid:
                    return child
        return None

    def models(self):
        return self.http.get("/stats").json()["models"]

    def stats(self, index=0):
        return self.models()[index]["stats"]

    def metrics(self):
        """Each sample's value by name, summed over its labels."""
        totals = {}
        for family in text_string_to_metric_families(self.http.get("/metrics").text):
            for sample in family.samples:
                totals[sample.name] = totals.get(sample.name, 0) + sample.value
        return totals

    def _announced_url(self):
        assert self.process.poll() is None, self.log
        found = re.search(r"Listening on (\S+)\n", self.log)
        return found and found[1]


@contextmanager
def serve(*flags, api_key=None, env=None, launcher=PICKLING, settings="", forks=True, data=None):
    """Runs `mlxrt serve FLAGS` until the block ends. Only `REAL` starts afresh, with a worker."""
    key = ["--api-key", api_key] if api_key else []
    command = [*launcher, "serve", "--port", "0", *key, *map(str, flags)]
    with tempfile.TemporaryDirectory() as folder, (Path(folder) / "log").open("w") as log:
        # A home of its own, so that no other test's command finds it. The cache is slow to make.
        paths.cache_dir().mkdir(parents=True, exist_ok=True)
        Path(folder, "cache").symlink_to(paths.cache_dir())
        if data:
            Path(folder, "data").symlink_to(data)
        Path(folder, "settings.toml").write_text(settings)
        env = {**(env or os.environ), "MLXRT_HOME": folder}
        start = fork if forks and launcher != REAL else subprocess.Popen
        process = start(command, stdout=log, stderr=log, env=env)
        try:
            server = Server(process, Path(log.name), api_key)
            with server.http:
                yield server
        finally:
            process.terminate()
            try:
                process.wait(30)
            finally:
                process.kill()
