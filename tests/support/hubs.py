"""A stand-in for the Hugging Face hub on loopback, with one model, org/tiny. The real hub client talks to it."""

import contextlib
import hashlib
import http.server
import json
import os
import re
import shutil
import threading

from tests.support.clusters import LOOPBACK

MODEL = "org/tiny"
COMMIT = "c" * 40


def _is_lfs(name):
    return name.endswith(".safetensors")


def _entry(name, content):
    lfs = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 130}
    entry = {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
    return entry | ({"lfs": lfs} if _is_lfs(name) else {})


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.do_HEAD()
        with contextlib.suppress(ConnectionError):
            if _is_lfs(self.path):
                self.server.weight_bytes_sent += len(body)
                self.server.send_weights(self.wfile, body)
            else:
                self.wfile.write(body)

    def do_HEAD(self):
        self.server.paths.append(self.path)
        status, headers, body = self.server.interfere(self) or self._answer()
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def _answer(self):
        if MODEL not in self.path:
            return 401, {}, b""
        named = re.search(r"/(?:revision|tree|resolve)/([^/?]+)", self.path)
        revision = named[1] if named else "main"
        commit = self.server.refs.get(revision, revision)
        if commit not in self.server.commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        files = {path.name: path.read_bytes() for path in self.server.commits[commit].iterdir()}
        if "/tree/" in self.path:
            return 200, {}, json.dumps([_entry(*file) for file in files.items()]).encode()
        if self.path.startswith("/api/"):
            info = {"id": MODEL, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return 200, {}, json.dumps(info).encode()
        name = self.path.rpartition("/")[2]
        body = files[name]
        headers = {"ETag": (hashlib.sha256 if _is_lfs(name) else hashlib.sha1)(body).hexdigest()}
        headers["X-Repo-Commit"] = commit
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return 206, headers, body[int(span[1]) : int(span[2]) + 1]
        return 200, headers, body

    def log_message(self, *arguments):
        pass


class Hub(http.server.ThreadingHTTPServer):
    """The stand-in server. A test may replace `send_weights`, and `interfere`, which can answer in the hub's place."""

    def __init__(self, model, scratch):
        super().__init__((LOOPBACK, 0), _Handler)
        self.folder = shutil.copytree(model, scratch / "repo")
        self.commits = {COMMIT: self.folder}
        self.refs = {"main": COMMIT}
        self.paths = []
        self.weight_bytes_sent = 0
        self.closing = threading.Event()
        self.cache = scratch / "cache" / "hub" / "models--org--tiny"
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        self.env |= {"HF_ENDPOINT": f"http://{LOOPBACK}:{self.server_port}", "HF_HOME": str(scratch / "cache")}
        self.env["XDG_CACHE_HOME"] = str(scratch / "xdg")
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *error):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def interfere(self, request):
        return None

    def send_weights(self, connection, body):
        connection.write(body)
