"""A small model hub on loopback, for the real hub client to download from."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import StreamRequestHandler, ThreadingTCPServer

MODEL = "someone/tiny"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.files, self.requests, self.downloads = {}, [], []
        #: The ids under which it offers its files.
        self.names = {MODEL}
        self.token = self.cut_short = self.outage = None
        #: The files of older commits.
        self.earlier = {}
        self.gives_ranges, self.ranged_bytes = True, 0

    @property
    def commit(self):
        return hashlib.sha1(b"".join(self.files.values())).hexdigest()

    def publish(self, folder, **extra):
        self.files = {path.name: path.read_bytes() for path in folder.iterdir()} | extra


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.requests.append(path)
        if hub.outage:
            self.reply(hub.outage)
        elif not any(name in path for name in hub.names):
            self.reply(404, {"X-Error-Code": "RepoNotFound"})
        elif "/resolve/" in path:
            self.send_file(*path.split("/", 5)[4:])
        elif path.endswith(("/main", "/dev", hub.commit)):
            files = [{"rfilename": name} for name in hub.files]
            listing = {"id": MODEL, "sha": hub.commit, "siblings": files}
            self.reply(200, body=json.dumps(listing).encode())
        else:
            self.reply(404, {"X-Error-Code": "RevisionNotFound"})

    do_HEAD = do_GET

    def send_file(self, revision, name):
        hub = self.server
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        commit = revision if revision in hub.earlier else hub.commit
        body = hub.earlier.get(commit, hub.files)[name]
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(body).hexdigest()}
        if hub.gives_ranges and (
            asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        ):
            body = body[int(asked[1]) : int(asked[2]) + 1]
            hub.ranged_bytes += len(body)
            return self.reply(206, headers, body)
        if self.command == "GET":
            hub.downloads.append(name)
            body = body[:100] if name == hub.cut_short else body
        return self.reply(200, headers, body)

    def reply(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class SocksProxy(ThreadingTCPServer):
    """Speaks SOCKS 5, and gives every connection to the hub."""

    def __init__(self, hub):
        super().__init__(("127.0.0.1", 0), SocksHandler)
        self.hub, self.num_connections = hub, 0
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class SocksHandler(StreamRequestHandler):
    def handle(self):
        _, num_methods = self.rfile.read(2)
        self.rfile.read(num_methods)
        self.wfile.write(b"\5\0")
        address = self.rfile.read(10)[3:]
        self.wfile.write(b"\5\0\0" + address)
        self.server.num_connections += 1
        HubHandler(self.connection, self.client_address, self.server.hub)
