"""A stand-in for the Hugging Face hub, which serves one folder as any model."""

import hashlib
import importlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants

COMMIT = "a" * 40


@contextmanager
def hub(folder, monkeypatch, token=None):
    """Yield the list of the files that have been downloaded."""
    downloaded = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path, status = self.path.partition("?")[0], 200
            sizes = {file.name: file.stat().st_size for file in folder.iterdir()}
            if token and self.headers["Authorization"] != f"Bearer {token}":
                status, body = 401, b"{}"
            elif "/tree/" in path:
                entries = [{"type": "file", "path": n, "size": s} for n, s in sizes.items()]
                body = json.dumps([one | {"oid": etag(one["path"])} for one in entries]).encode()
            elif path.startswith("/api/"):
                siblings = [{"rfilename": name, "size": size} for name, size in sizes.items()]
                body = json.dumps({"id": "a/b", "sha": COMMIT, "siblings": siblings}).encode()
            elif (name := path.rpartition("/")[2]) in sizes:
                body = (folder / name).read_bytes()
                if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                    status, body = 206, body[int(part[1]) : int(part[2]) + 1]
                elif self.command == "GET":
                    downloaded.append(name)
            else:
                status, body = 404, b"{}"
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            if status == 404:
                self.send_header("X-Error-Code", "EntryNotFound")
            named = re.search(r"/resolve/([0-9a-f]{40})/", path)
            self.send_header("X-Repo-Commit", named[1] if named else COMMIT)
            self.send_header("ETag", etag(path.rpartition("/")[2]))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        monkeypatch.delenv("HF_HUB_OFFLINE")
        importlib.reload(constants)
        try:
            yield downloaded
        finally:
            server.shutdown()


def etag(name):
    return hashlib.sha1(name.encode()).hexdigest()
