"""A Hub on a loopback port that can also be closed or fall silent, and a process that has it as its HF_ENDPOINT.

The libraries read their endpoint and folders at import, so `python -m tests.faults.download_hub` runs the commands.
"""

import hashlib
import io
import json
import os
import re
import socket
import sys
import threading
import traceback
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

TOKEN = "canary-of-the-hub"
_API = re.compile(r"/api/(?:model|dataset)s/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)/?(.*))?")
_FILE = re.compile(r"/(?:datasets/)?([^/]+/[^/]+)/(resolve)/([^/]+)/(.*)")


class Hub:
    """Serves `root`/owner/name/revision/. The owners `gated` and `private` want TOKEN."""

    def __init__(self, root):
        self.root, self._reserved = root, socket.socket()
        self._reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reserved.bind(("127.0.0.1", 0))  # and never listens, so the port is closed while no server is up
        self.address = self._reserved.getsockname()
        self.url = f"http://127.0.0.1:{self.address[1]}"

    @contextmanager
    def being(self, state):
        """`up`, `failing` with 503, `silent` after it accepts, or anything else for closed."""
        if state == "silent":
            with socket.create_server(self.address, backlog=64):
                yield
        elif state in ("up", "failing"):
            with ThreadingHTTPServer(self.address, _Handler) as server:
                server.root, server.failing = self.root, state == "failing"
                threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
                try:
                    yield
                finally:
                    server.shutdown()
        else:
            yield

    def close(self):
        self._reserved.close()


def _digest(data):
    return hashlib.sha1(data).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        match = _API.fullmatch(path := unquote(urlsplit(self.path).path)) or _FILE.fullmatch(path)
        if self.server.failing or not match:
            return self.answer(503 if self.server.failing else 404)
        name, route, revision, rest = match.groups()
        locked = name.startswith(("gated/", "private/")) and self.headers["Authorization"] != f"Bearer {TOKEN}"
        if locked and name.startswith("gated/"):
            return self.answer(401, error="GatedRepo")
        if locked or not (self.server.root / name).is_dir():
            return self.answer(401, error="RepoNotFound")
        commits = {_digest(str(folder).encode()): folder for folder in (self.server.root / name).iterdir()}
        commit = next((sha for sha, folder in commits.items() if (revision or "main") in (sha, folder.name)), None)
        if commit is None:
            return self.answer(404, error="RevisionNotFound")
        files = {file.name: file.read_bytes() for file in commits[commit].iterdir()}
        entries = [{"type": "file", "path": n, "size": len(data), "oid": _digest(data)} for n, data in files.items()]
        if rest and rest not in files:
            return self.answer(404, commit=commit, error="EntryNotFound")
        if route == "resolve":
            return self.answer(200, files[rest], commit)
        if route == "paths-info":
            asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            entries = [entry for entry in entries if entry["path"] in asked]
        about = {"id": name, "sha": commit, "siblings": [{"rfilename": file} for file in files]}
        return self.answer(200, json.dumps(entries if route in ("tree", "paths-info") else about).encode())

    do_HEAD = do_POST = do_GET

    def answer(self, status, body=b"", commit=None, error=None):
        self.send_response(status)
        headers = {"Content-Length": str(len(body)), "ETag": _digest(body), "X-Repo-Commit": commit}
        for name, value in (headers | {"X-Error-Code": error}).items():
            if value:
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    def log_message(self, *_):
        pass


def _run_commands():
    """A line in is a folder, a command line and whether HF_HUB_OFFLINE is set. A line out is what came of it."""
    endpoint, connections, replies = urlsplit(os.environ["HF_ENDPOINT"]), [], os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    def only_the_hub(event, arguments):
        if event in ("socket.connect", "socket.getaddrinfo"):
            address = arguments[1] if event == "socket.connect" else arguments[:2]
            if tuple(address) != (endpoint.hostname, endpoint.port):
                raise SystemExit(f"{address} is not the mock Hub.")
            connections.append(event)

    sys.addaudithook(only_the_hub)
    import datasets
    import huggingface_hub

    from trunkline._util import hub
    from trunkline.cli.main import main

    datasets.config.USE_PARQUET_EXPORT = False  # which another host serves
    for folder, argv, offline in map(json.loads, sys.stdin):
        os.chdir(folder)
        huggingface_hub.constants.HF_HUB_OFFLINE = datasets.config.HF_HUB_OFFLINE = offline
        for memory in (connections, hub._answers, hub._announced):  # as in a new process
            memory.clear()
        with redirect_stdout(shown := io.StringIO()), redirect_stderr(shown):
            try:
                code = main(argv)
            except Exception:
                code = traceback.format_exc()
        assert huggingface_hub.constants.HF_HUB_OFFLINE == datasets.config.HF_HUB_OFFLINE == offline
        print(json.dumps([code, shown.getvalue(), connections.count("socket.connect")]), file=replies, flush=True)


if __name__ == "__main__":
    _run_commands()
