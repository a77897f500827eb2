"""A local stand-in for the hub's download route."""

import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants

REVISION = "0a0a878aabd35664cf0885055cccffe8d35413d0"
PREFIX = f"/datasets/trinhvu21/token-cx-artifacts/resolve/{REVISION}/"


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub, path = self.server, self.server.root / self.path.removeprefix(PREFIX)
        if hub.refuses or not self.path.startswith(PREFIX) or not path.is_file():
            self.send_response(403 if hub.refuses else 404)
            if not hub.refuses:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.send_header("Content-Length", "0")
            self.end_headers()
            return
        data = path.read_bytes()
        digest = hashlib.sha256(data)
        if path.suffix in (".txt", ".json") or path.stem == "diagnostics":  # kept in git itself
            digest = hashlib.sha1(f"blob {len(data)}\0".encode() + data)
        self.send_response(200)
        self.send_header("X-Repo-Commit", REVISION)
        self.send_header("ETag", f'"{digest.hexdigest()}"')
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        if self.command == "GET":
            hub.downloads.append(path.name)
            self.wfile.write(hub.on_the_wire(path.name, data))

    do_GET = do_HEAD

    def log_message(self, *args):
        pass


@contextmanager
def serving(root, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.root, hub.downloads, hub.refuses = root, [], False
        hub.on_the_wire = lambda name, data: data
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for switch in ("HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_IMPLICIT_TOKEN"):
            monkeypatch.setenv(switch, "1")
            monkeypatch.setattr(constants, switch, True)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
