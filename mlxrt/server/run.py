"""The server's process: its start, and its orderly end."""

import asyncio
import logging
import resource
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import FrameType

import uvicorn

from mlxrt.errors import MlxrtError
from mlxrt.server import limits
from mlxrt.server.app import create_app
from mlxrt.server.guard import Access
from mlxrt.server.port import Port
from mlxrt.server.refusal import Refusal, log
from mlxrt.server.service import Service

_WORKERS = 32  # enough that a few long prompts being tokenised do not delay the short ones
# How often the models' status is read, in uvicorn's ticks of a tenth of a second.
_BUSY_TICKS = 5
_IDLE_TICKS = 30
_OPEN_FILES = 10_240  # a socket for each waiting request; macOS starts processes at 256


def run(service: Service, access: Access, port: Port, *, preload: bool) -> None:
    """Serves until a signal arrives. Raises if an engine has died for good."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _OPEN_FILES:
        with suppress(ValueError, OSError):
            wanted = _OPEN_FILES if hard < 0 else min(_OPEN_FILES, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    asyncio.run(_Server(service, access).live(port, preload))


class _Server(uvicorn.Server):
    def __init__(self, service: Service, access: Access) -> None:
        app = create_app(service, access)
        super().__init__(
            uvicorn.Config(
                app,
                lifespan="off",
                ws="none",
                log_config=None,
                access_log=False,
                proxy_headers=False,
                server_header=False,
                timeout_keep_alive=75,  # longer than clients keep a connection for reuse
            )
        )
        self._service = service
        self._failure: str | None = None
        self._hurried = False

    async def live(self, port: Port, preload: bool) -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_WORKERS, "mlxrt-http"))
        pool = self._service.pool
        if preload:
            await pool.use(pool.default or pool.models[0], lambda _: None)
        await self.serve([port.hand_over()])
        if self._failure is not None:
            raise MlxrtError(f"the engine failed: {self._failure}")
        await pool.close()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            host, port = listener.getsockname()[:2]
            log.info("Listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's, does not raise the signal again at the end, so the exit code is 0."""
        self._hurried = self.should_exit
        self.should_exit = True

    async def on_tick(self, counter: int) -> bool:
        interval = _BUSY_TICKS if self._service.exchanges else _IDLE_TICKS
        if counter % interval == 0:
            pool = self._service.pool
            status = await pool.refresh()
            self._failure = None if pool.loader.recovers else status.failure
        return await super().on_tick(counter) or self._failure is not None

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        ending = asyncio.create_task(self._end_requests())
        await super().shutdown(sockets)
        ending.cancel()

    async def _end_requests(self) -> None:
        """Replies get a moment to finish, then an error, and then stuck clients are dropped."""
        if self._failure is None:
            log.info("Shutting down")
            for _ in range(round(limits.SHUTDOWN_SECONDS / 0.1)):
                await asyncio.sleep(0 if self._hurried else 0.1)
            self._service.abort(Refusal("the server is shutting down", status=503))
        else:
            self._service.abort(Refusal(f"the engine failed: {self._failure}", status=500))
        await asyncio.sleep(1)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
