"""As much of S3 as a daemon uses, in memory, with the faults of a busy object store."""

import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from tests.daemon.fleet.servers import BUCKET

_LISTED = "<Contents><Key>{}</Key><Size>{}</Size><LastModified>2030-01-01T00:00:00Z</LastModified></Contents>"


class FaultyS3(ThreadingHTTPServer):
    """`fault(method, key)` gives None, or a status, or "stall", "stall midway" or "hang up". A listing is a LIST."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.port, self.objects, self.closing = self.server_address[1], {}, threading.Event()
        self.inject(lambda method, key: None)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *error):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def inject(self, fault):
        self.fault, self.injected = fault, []


def for_a_while(seconds, fault, when=lambda method, key: True):
    """The time counts from the first request that it applies to."""
    starts = []

    def decide(method, key):
        if when(method, key):
            starts.append(time.monotonic())
            return fault if starts[-1] - starts[0] < seconds else None
        return None

    return decide


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *_):
        pass

    def serve(self):
        url, server = urlsplit(self.path), self.server
        method, key = self.command, unquote(url.path).removeprefix(f"/{BUCKET}").lstrip("/")
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if not key:
            method, key = "LIST", parse_qs(url.query)["prefix"][0]
        if fault := server.fault(method, key):
            server.injected.append((method, key))
        if isinstance(fault, int):
            return self.send(fault, b"<Error><Code>Injected</Code></Error>")
        if fault == "stall":
            server.closing.wait()
        if fault in ("stall", "hang up"):
            self.close_connection = True
            return None
        return self.send(*self.answer(method, key, body), stalls=fault == "stall midway")

    do_GET = do_HEAD = do_PUT = do_DELETE = serve

    def answer(self, method, key, body):
        objects = self.server.objects
        if method == "LIST":
            rows = (
                _LISTED.format(name, len(data))
                for name, data in list(objects.items())
                if name.startswith(key)
            )
            return 200, f"<ListBucketResult>{''.join(rows)}</ListBucketResult>".encode()
        if method == "PUT":
            if self.headers.get("If-None-Match") and key in objects:
                return 412, b""
            objects[key] = body
            return 200, b""
        if key not in objects:
            return 404, b""
        if method == "DELETE":
            del objects[key]
            return 204, b""
        data = objects[key]
        if wanted := self.headers.get("Range"):
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            if first >= len(data):
                return 416, b""
            part = data[first : last + 1]
            return 206, part, {"Content-Range": f"bytes {first}-{first + len(part) - 1}/{len(data)}"}
        return 200, data

    def send(self, status, data, headers=(), stalls=False):
        self.send_response(status)
        usual = {"Content-Length": len(data), "ETag": '"0"', "Last-Modified": self.date_time_string()}
        for name, value in (usual | dict(headers)).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data[: len(data) // 2] if stalls else data)
        if stalls:
            self.server.closing.wait()
