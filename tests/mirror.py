"""A stand-in for a mirror of the hub, on loopback. Like some real ones, it serves files and cannot list them."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

COMMIT = "c0" * 20


@contextmanager
def mirror(folder, cache):
    """Serves `folder` as any repository. `sent` counts each file's bytes, and files in `failing` get that status."""
    state = SimpleNamespace(sent={}, failing={}, lists=False)

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.answer(False)

        def do_GET(self):
            self.answer(True)

        def answer(self, with_body):
            asked = re.fullmatch(r"/[^/]+/[^/]+/resolve/[^/]+/([^?]+).*", self.path)
            name, data = asked and asked[1], None
            if name and (folder / name).is_file():
                data = (folder / name).read_bytes()
            elif "/tree/" in self.path and state.lists:
                files = [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]
                data = json.dumps([{"type": "file", "path": each, "size": 1, "oid": "0"} for each in files]).encode()
            elif "/revision/" in self.path:
                data = json.dumps({"id": "some/model", "sha": COMMIT}).encode()
            status = state.failing.get(name, 404 if data is None else 200)
            self.send_response(status)
            self.send_header("Content-Length", str(len(data) if status == 200 else 0))
            if status == 200:
                self.send_header("ETag", f'"{hashlib.sha1(data).hexdigest()}"')
                self.send_header("X-Repo-Commit", COMMIT)
            self.end_headers()
            with suppress(OSError):
                for start in range(0, len(data) if with_body and status == 200 else 0, 1 << 16):
                    state.sent[name] = state.sent.get(name, 0) + self.wfile.write(data[start : start + (1 << 16)])

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        state.variables = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_CACHE": str(cache)}
        try:
            yield state
        finally:
            server.shutdown()
