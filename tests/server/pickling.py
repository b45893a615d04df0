"""`mlxrt`, with the worker as a thread: every call is pickled, and no process is started."""

import socket
import threading

from mlxrt.cli import main
from mlxrt.worker import supervisor
from mlxrt.worker.channel import LOADER
from mlxrt.worker.host import Host
from mlxrt.worker.proxy import Client


class PicklingLoader(supervisor.Supervisor):
    recovers = False  # like rank 0's

    def __init__(self, make_loader):
        ours, theirs = socket.socketpair()
        host, self.client = Host(theirs), Client(ours)
        host.loader.set_result(make_loader())
        for serve in (host.serve, self.client.listen):
            threading.Thread(target=serve, daemon=True).start()

    def _client(self):
        return self.client

    def status(self):
        return self.client.ask(LOADER, "status").result()

    def close(self):
        self.client.channel.close()


if __name__ == "__main__":
    supervisor.Supervisor = PicklingLoader
    main()
