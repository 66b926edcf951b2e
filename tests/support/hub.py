"""A Hub on loopback that serves folders, and notes what it was asked for."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


class Hub:
    def __init__(self, host="127.0.0.1"):
        self.revisions = {}
        """(repository, branch or commit) to (commit, folder)."""
        self.token = None
        self.storage = None
        """Where files are redirected to."""
        self.tokens_seen = []
        self.served, self.counting = 0, threading.Lock()
        self.failures = 0
        """How many requests are to fail next."""
        self._server = ThreadingHTTPServer((host, 0), type("Handler", (_Handler,), {"hub": self}))
        self.url = f"http://{host}:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def add(self, repository, folder, branch="main"):
        commit = f"{len(self.revisions):040x}"
        self.revisions[repository, branch] = self.revisions[repository, commit] = (commit, folder)
        return commit

    def close(self):
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.hub
        listing = re.fullmatch(r"/api/models/(.+)/revision/(.+)", self.path)
        asked = listing or re.fullmatch(r"/(.+)/resolve/([^/]+)/(.+)", self.path)
        hub.tokens_seen.append(self.headers["Authorization"])
        if hub.failures:
            hub.failures -= 1
            return self._reply(503)
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self._reply(401)
        if not asked or (asked[1], unquote(asked[2])) not in hub.revisions:
            return self._reply(404)
        commit, folder = hub.revisions[asked[1], unquote(asked[2])]
        if listing:
            names = [{"rfilename": path.name} for path in folder.iterdir()]
            return self._reply(200, json.dumps({"sha": commit, "siblings": names}).encode())
        if hub.storage:
            return self._reply(302, headers={"Location": hub.storage + self.path})
        start, last = map(int, re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"]).groups())
        with (folder / asked[3]).open("rb") as file:
            size = file.seek(0, 2)
            file.seek(start)
            data = file.read(last + 1 - start)
        with hub.counting:
            hub.served += len(data)
        return self._reply(206, data, {"Content-Range": f"bytes {start}-{start + len(data) - 1}/{size}"})

    def _reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
