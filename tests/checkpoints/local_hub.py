"""A hub on loopback, with one repository whose branch can move, and which can be busy."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

REPO = "llm-parity/local"


class LocalHub:
    def __init__(self, folder):
        self.files = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.commit, self.busy, self.gated, self.claimed_size = "a" * 40, 0, False, None
        self.fetched = []
        """The revision and the name of each file that was downloaded whole."""

    def answer(self, method, path, span):
        """The status, the headers and the body."""
        if self.busy:
            self.busy -= 1
            return 429, {}, b""
        if asked := re.match(rf"/api/models/{REPO}(?:/revision/(\w{{40}}))?", path):
            siblings = [{"rfilename": name} for name in self.files]
            return 200, {}, json.dumps({"id": REPO, "sha": asked[1] or self.commit, "siblings": siblings}).encode()
        asked = re.fullmatch(rf"/{REPO}/resolve/(\w+)/(.+)", path)
        if not asked or asked[2] not in self.files:
            return 404, {}, b""
        is_weights, body = asked[2].endswith(".safetensors"), self.files[asked[2]]
        if self.gated and is_weights:
            return 403, {"X-Error-Code": "GatedRepo"}, b""
        headers = {"X-Repo-Commit": self.commit if asked[1] == "main" else asked[1]}
        headers["ETag"] = f'"{hashlib.sha256(body).hexdigest()}"'
        if self.claimed_size and is_weights:
            headers["X-Linked-Size"] = str(self.claimed_size)
        if span:
            first, last = map(int, re.findall(r"\d+", span))
            return 206, headers, body[first : last + 1]
        if method == "GET":
            self.fetched.append((asked[1], asked[2]))
        return 200, headers, body

    @contextlib.contextmanager
    def serving(self):
        hub = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                status, headers, body = hub.answer(self.command, self.path, self.headers.get("range"))
                self.send_response(status)
                for name, value in (headers | {"Content-Length": len(body)}).items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(body if self.command == "GET" else b"")

            do_HEAD = do_GET

            def log_message(self, *arguments):
                pass

        with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
            yield f"http://127.0.0.1:{server.server_port}"
            server.shutdown()
