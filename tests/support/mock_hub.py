"""Stands in for the Hugging Face hub on loopback. It records downloads, and can fail or stall."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT, OLD_COMMIT = "c" * 40, "d" * 40


class MockHub(ThreadingHTTPServer):
    """Serves `repositories[name][file]`, which is bytes or JSON. org/gated needs a token."""

    def __init__(self, repositories):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repositories = repositories
        self.commits = {"main": COMMIT, COMMIT: COMMIT, "old": OLD_COMMIT, OLD_COMMIT: OLD_COMMIT}
        self.fetched = {}
        self.described = []  # The name in each request for a model's description.
        self.errors = []  # The next requests get these statuses. None lets a request through.
        self.listing_error = None  # Every request for a model's description gets this status.
        self.stalled_file = None  # This file's download never ends, and sets `stalled`.
        self.stalled = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,)).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def variables(self, cache):
        """Returns the environment variables that lead the hub's library here."""
        return {
            "HF_HOME": str(cache),
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, listing = self.server, self.path.startswith("/api/models/")
        path = self.path.partition("?")[0].removeprefix("/api/models").strip("/").split("/")
        name, file = "/".join(path[:2]), "/".join(path[4:])
        commit = hub.commits.get(path[3] if path[3:] else "main")
        files = hub.repositories.get(name)
        if files is None:
            self.answer(404, {}, {"X-Error-Code": "RepoNotFound"})
        elif hub.errors and (status := hub.errors.pop(0)):
            self.answer(status, {}, {})
        elif commit is None:
            self.answer(404, {}, {"X-Error-Code": "RevisionNotFound"})
        elif path[2:3] == ["tree"]:
            entry = {"type": "file", "size": 1, "oid": commit}
            self.answer(200, [entry | {"path": file} for file in files], {})
        elif listing:
            hub.described.append(name)
            siblings = [{"rfilename": file} for file in files]
            self.answer(
                hub.listing_error or 200, {"id": name, "sha": commit, "siblings": siblings}, {}
            )
        elif name == "org/gated" and self.headers["Authorization"] != "Bearer sesame":
            self.answer(401, {}, {"X-Error-Code": "GatedRepo"})
        elif file == hub.stalled_file and self.command == "GET":
            hub.stalled.set()
            self.rfile.read()  # This returns when the client leaves.
        else:
            hub.fetched.setdefault(name, set()).add(file)
            self.answer(200, files[file], {"X-Repo-Commit": commit})

    do_HEAD = do_GET

    def answer(self, status, content, headers):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        headers |= {"Content-Length": len(body), "ETag": hashlib.sha1(body).hexdigest()}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)
