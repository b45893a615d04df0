"""The server's app over real worker processes that crash, freeze and stall."""

import asyncio
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import httpx
import psutil
import pytest

from mlxrt.server.app import create_app
from mlxrt.server.guard import Access
from mlxrt.server.pool import ModelPool
from mlxrt.server.served import ServedModel
from mlxrt.server.service import Service
from mlxrt.worker import supervisor
from tests.polling import soon, until
from tests.server import wire
from tests.server.process import has_ended
from tests.worker.scripted import LISTING, Scripted


class App:
    def __init__(self, loader):
        self.service = Service(ModelPool(loader, [ServedModel(LISTING, {})]), {})
        transport = httpx.ASGITransport(create_app(self.service, Access(None, True)))
        self.http = httpx.AsyncClient(transport=transport, base_url="http://localhost")

    def post(self, order, path=wire.CHAT, **settings):
        return asyncio.create_task(self.http.post(path, json=wire.body(path, order, **settings)))

    async def pid(self, after=0):
        """The worker's, once `after` earlier requests have reached it."""
        exchanges = self.service.exchanges
        await soon(lambda: sum(each._was_accepted for each in exchanges) >= after)
        return int(wire.text_of(await self.post("answer")))


def scenario(test):
    async def run(monkeypatch):
        monkeypatch.setattr(supervisor, "IDLE_POLL_SECONDS", 0.1)
        with closing(supervisor.Supervisor(Scripted)) as loader:
            await asyncio.wait_for(test(App(loader), monkeypatch), 120)

    return lambda monkeypatch: asyncio.run(run(monkeypatch))


@scenario
async def test_a_frozen_worker_is_replaced_and_those_who_waited_are_served(app, monkeypatch):
    first = await app.pid()
    waiting = [app.post(f"wait in {first}", stream=stream) for stream in (True, False)]
    running = app.post("run", wire.OLLAMA_CHAT, stream=True)
    await app.pid(after=3)
    monkeypatch.setattr(supervisor, "SILENCE_SECONDS", 1)
    os.kill(first, signal.SIGSTOP)
    assert (await app.http.get("/health")).status_code == 200
    resumed = wire.text_of(await running)
    monkeypatch.undo()
    [second] = {int(wire.text_of(await each)) for each in waiting}
    assert resumed == f"a{second}"
    assert second != first and has_ended(first)


@scenario
async def test_a_request_that_crashes_twice_is_refused_and_its_neighbour_is_not(app, _):
    neighbour = app.post(f"wait in {await app.pid()}")
    await app.pid(after=1)
    refusal = await app.post("crash")
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (400, "request_crashed_worker")
    survivor = int(wire.text_of(await neighbour))
    assert "two crashes" in (await app.post("crash")).text
    assert await app.pid() == survivor


@scenario
async def test_stalls_and_failures_are_crashes_and_a_loop_of_them_backs_off(app, _):
    assert "two crashes (the worker process made no progress" in (await app.post("stall")).text
    assert "the device is gone" in (await app.post("fail")).text
    for response in (await app.http.get("/health"), await app.post("answer")):
        assert response.status_code == 503
        assert "the device is gone, the last of 4 crashes in a row" in response.text
    async with asyncio.timeout(120):
        while (await app.http.get("/health")).status_code != 200:
            await asyncio.sleep(0.1)
    # A fault in a call is that call's alone.
    worker = await app.pid()
    with pytest.raises(RuntimeError, match="KeyError"):
        await app.http.post("/tokenize", json={"prompt": "no such thing"})
    assert await app.pid() == worker


@scenario
async def test_a_worker_starts_although_the_servers_folder_is_gone(app, monkeypatch):
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.syspath_prepend(Path.cwd())
        monkeypatch.chdir(folder)
        first = await app.pid()
    os.kill(first, signal.SIGKILL)
    await soon(lambda: has_ended(first))
    assert await app.pid() != first


@scenario
async def test_a_worker_that_cannot_start_is_a_503_with_the_cause_until_one_can(app, monkeypatch):
    async def health_once(status):
        while (health := await app.http.get("/health")).status_code != status:
            await asyncio.sleep(0.05)
        return health

    first = await app.pid()
    monkeypatch.setenv("SCRIPTED_IMPORT", "a_module_that_was_uninstalled")
    os.kill(first, signal.SIGKILL)
    for response in (await health_once(503), await app.post("answer"), await health_once(503)):
        assert response.status_code == 503 and "a_module_that_was_uninstalled" in response.text
    monkeypatch.undo()
    await health_once(200)
    assert await app.pid() != first


@pytest.mark.parametrize("frozen", [False, True])
def test_no_worker_outlives_a_killed_server(frozen):
    program = """if True:
        from mlxrt.worker.supervisor import Supervisor
        from tests.worker.scripted import LISTING, Scripted
        print(*Supervisor(Scripted).load(LISTING, {}).encode("pid"), flush=True)
        input()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as server:
        worker = psutil.Process(int(server.stdout.readline()))
        if frozen:
            worker.suspend()
            until(lambda: worker.status() == psutil.STATUS_STOPPED)
        server.kill()
    until(lambda: has_ended(worker.pid), 30)
