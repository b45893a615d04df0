"""A model hub of our own on the loopback interface, with one repository."""

import hashlib
import json
import os
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

REPOSITORY = "acme/tiny"


def digest(content):
    return hashlib.sha256(content).hexdigest()


class Hub(ThreadingHTTPServer):
    """`files` are those of the branch main. To change them is to push."""

    def __init__(self, cache):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.cache = cache
        self.files = {}
        self.tags = {}
        self.commits = {}
        self.info = {}  # more for the repository's description
        self.requests = []
        self.served = []
        self.refusal = None  # the status and headers for every file
        self.cut_off = None
        self.on_request = lambda path: None
        self.halfway = lambda name: None

    def handle_error(self, request, address):
        """Tests kill their clients."""

    def publish(self, folder):
        paths = [path for path in folder.rglob("*") if path.is_file()]
        self.files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}

    def commit(self, revision="main"):
        if revision != "main":
            return self.tags.get(revision) or (revision if revision in self.commits else None)
        commit = digest(repr({name: digest(data) for name, data in self.files.items()}).encode())
        self.commits[commit[:40]] = dict(self.files)
        return commit[:40]

    @property
    def environment(self):
        inherited = {name: value for name, value in os.environ.items() if name[:3] != "HF_"}
        ours = {"HF_ENDPOINT": self.url, "HF_HUB_CACHE": str(self.cache)}
        return (
            inherited | ours | {"HF_HOME": str(self.cache.parent), "HF_HUB_DISABLE_TELEMETRY": "1"}
        )


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        hub.on_request(path)
        _, is_ours, rest = path.partition(REPOSITORY)
        _, route, revision, name = [*rest.split("/", 3), "", "", ""][:4]
        commit = hub.commit(revision or "main")
        if not is_ours or rest[:1] not in "/":
            self.answer(404, headers={"X-Error-Code": "RepoNotFound"})
        elif commit is None:
            self.answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        elif route == "tree":
            entries = [
                {"type": "file", "path": name, "size": len(content), "oid": digest(content)}
                for name, content in hub.commits[commit].items()
            ]
            self.answer(200, json.dumps(entries).encode())
        elif route != "resolve":
            files = hub.commits[commit].items()
            siblings = [{"rfilename": name, "size": len(data)} for name, data in files]
            info = {"id": REPOSITORY, "sha": commit, "siblings": siblings} | hub.info
            self.answer(200, json.dumps(info).encode())
        elif hub.refusal:
            self.answer(hub.refusal[0], headers=hub.refusal[1])
        else:
            self.send_file(name, commit)

    do_HEAD = do_GET

    def send_file(self, name, commit):
        content = self.server.commits[commit][name]
        headers = {"ETag": f'"{digest(content)}"', "X-Repo-Commit": commit}
        if "Range" in self.headers:
            first, last = self.headers["Range"].removeprefix("bytes=").split("-")
            self.answer(206, content[int(first) : int(last or len(content)) + 1], headers)
            return
        if self.command == "GET":
            self.server.served.append(name)
        self.answer(200, content, headers, name)

    def answer(self, status, body=b"", headers=None, name=""):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2])
            self.server.halfway(name)
            if name != self.server.cut_off:
                self.wfile.write(body[len(body) // 2 :])

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(checkpoint, tmp_path, monkeypatch):
    server = Hub(tmp_path / "hub")
    server.publish(checkpoint())
    # The client reads its environment variables once, on import.
    settings = {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(server.cache),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    # The client's waits between tries.
    monkeypatch.setattr(time, "sleep", lambda seconds, sleep=time.sleep: sleep(min(seconds, 0.01)))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()
