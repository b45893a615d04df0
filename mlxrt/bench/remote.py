"""Sides in other processes: OpenAI-compatible servers, and commands timed from their start."""

import json
import os
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import IO, Any
from urllib.parse import urlsplit

from mlxrt.bench.jobs import BenchRequest, Run, Trace
from mlxrt.errors import GenerationError, InvalidArgument

_PATIENCE = 600  # seconds


class Server:
    def __init__(self, url: str, model: str = "") -> None:
        self.url = url
        self.model = model

    def find_model(self, *names: str) -> None:
        """Use the first of `names` that the server lists, or else its only model."""
        with self._request("/models") as response:
            listed = [each["id"] for each in json.load(response)["data"]]
        found = [name for name in names if name in listed] or (listed if len(listed) == 1 else [])
        if not found:
            raise InvalidArgument(f"{self.url} must list {names[0]} or just one model: {listed}")
        self.model = found[0]

    def streams(self, run: Run) -> None:
        """Streamed chat completions, each sent when it is due."""
        readers: list[Future[None]] = []
        lock = threading.Lock()

        def send_due() -> None:
            with lock:
                readers.extend(pool.submit(self._read, *each, send_due) for each in run.due())

        with ThreadPoolExecutor(len(run.jobs)) as pool:
            send_due()
            while readers:
                readers.pop(0).result()

    def is_up(self) -> bool:
        with suppress(GenerationError), self._request("/health", root=""):
            return True
        return False

    def _read(self, job: BenchRequest, trace: Trace, on_tokens: Callable[[], None]) -> None:
        if job.pause:
            time.sleep(job.pause)
            trace.sent = time.perf_counter()
        body = {"model": self.model, "messages": trace.prompt, "max_tokens": job.count}
        body |= {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
        # Servers differ in what they sample with by default, so the common stages are named.
        body |= {"top_p": 1, "top_k": 0, "min_p": 0, **job.options}
        with self._request("/chat/completions", body) as response:
            event = None
            usage = None
            for line in response:
                if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                    continue
                event = json.loads(line[5:])
                usage = event.get("usage") or usage
                if _has_text(event):
                    trace.times.append(time.perf_counter())
                    on_tokens()
            if not usage:
                raise ValueError(f"its stream gave no usage, and ended with {event}")
            trace.times = _spread(trace.times or [time.perf_counter()], usage["completion_tokens"])
            cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
            if (cached) is not None:
                trace.cached = cached
                trace.computed = usage["prompt_tokens"] - cached
        on_tokens()

    @contextmanager
    def _request(self, route: str, body: Any = None, root: str = "/v1") -> Iterator[HTTPResponse]:
        try:
            url = urlsplit(self.url)
            if url.scheme not in ("http", "https") or not url.hostname:
                raise ValueError("write a URL like http://127.0.0.1:8080")
            connect = HTTPSConnection if url.scheme == "https" else HTTPConnection
            path = url.path.rstrip("/").removesuffix("/v1") + root + route
            method, data = ("POST", json.dumps(body).encode()) if body else ("GET", None)
            with closing(connect(url.netloc, timeout=_PATIENCE)) as connection:
                connection.request(method, path, data, {"Content-Type": "application/json"})
                response = connection.getresponse()
                if response.status != 200:
                    raise ValueError(f"{path} gave {response.status} {response.read(300)!r}")
                yield response
        except (OSError, HTTPException, ValueError, LookupError, TypeError) as error:
            raise GenerationError(f"cannot use the server at {self.url}: {error}") from error


def _has_text(event: dict[str, Any]) -> bool:
    deltas = (choice.get("delta") or {} for choice in event.get("choices") or ())
    return any(text for delta in deltas for key, text in delta.items() if key != "role")


def _spread(arrivals: list[float], tokens: int) -> list[float]:
    """A time for each token. An event may hold several, and does not say how many."""
    return [arrivals[((index + 1) * len(arrivals) - 1) // tokens] for index in range(tokens)]


@contextmanager
def serving(command: list[str], model: str) -> Iterator[Server]:
    """Run a server on a free loopback port."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    server = Server(f"http://127.0.0.1:{port}", model)
    deadline = time.monotonic() + _PATIENCE
    with _process([*command, "--host", "127.0.0.1", "--port", str(port)]) as (process, log):
        while not server.is_up():
            if process.poll() is not None or time.monotonic() > deadline:
                raise _failure(command, log)
            time.sleep(0.1)
        yield server


def launch(command: list[str], run: Run) -> None:
    """Time a command that prints one token, up to its first byte of output."""
    ((_, trace),) = run.due()
    with _process([*command, "--prompt", trace.prompt[-1]["content"]]) as (process, log):
        assert process.stdout
        process.stdout.read(1)
        trace.times = [time.perf_counter()]
        if process.wait():
            raise _failure(command, log)


@contextmanager
def _process(command: list[str]) -> Iterator[tuple[subprocess.Popen[bytes], IO[bytes]]]:
    env = {**os.environ, "PYTHONUNBUFFERED": "1"}
    for key in ("MLXRT_API_KEY", "LLAMA_API_KEY"):
        env.pop(key, None)
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log, env=env
        ) as process,
    ):
        try:
            yield process, log
        finally:
            process.kill()


def _failure(command: list[str], log: IO[bytes]) -> GenerationError:
    log.seek(0)
    ending = log.read()[-300:].decode(errors="replace")
    return GenerationError(f"`{' '.join(command)}` failed: {ending}")
