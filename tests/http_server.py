"""A loopback HTTP server for a folder, which can be slow or fail, and counts what it serves."""

import collections
import contextlib
import functools
import http.server
import os
import re
import threading
import time


class Server(http.server.ThreadingHTTPServer):
    """Use it as `with Server(folder) as server`, and read `f"{server.url}/name"`.

    Every option is an attribute that a test may change while it runs.

    Args:
        latency: Seconds before each answer.
        fail_every: One in this many first tries fails. Retries succeed and are not counted, so
            the number of failures does not depend on the order of requests. With 1, all fail.
        failures: Taken in turn: a status, "drop" for no answer, or "short" for half a body.
        ranges: False to ignore the Range header.
        stamps: False to send no ETag.
        head: False to refuse HEAD, as the server of a presigned URL does.
        refusal: If set, the status, content type and body with which every request is answered.
        token: If set, the Authorization header that a request needs.
    """

    request_queue_size = 128

    def __init__(
        self,
        folder,
        latency=0.0,
        fail_every=0,
        failures=(503, "drop", 429, "short"),
        ranges=True,
        stamps=True,
        token=None,
        head=True,
        refusal=None,
        handler=None,
    ):
        handler = functools.partial(handler or Handler, directory=str(folder))
        super().__init__(("127.0.0.1", 0), handler)
        self.head, self.refusal = head, refusal
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.latency, self.fail_every, self.failures = latency, fail_every, failures
        self.ranges, self.stamps, self.token = ranges, stamps, token
        self.lock, self.active, self._retries_due = threading.Lock(), 0, collections.Counter()
        self.reset()

    def reset(self):
        """`requests` counts all of them, `gets` and `bytes` only the contents of files."""
        self.requests = self.gets = self.bytes = self.failed = self.most_at_once = 0
        self._first_tries = 0
        self.log = []
        """The method, path and Range header of each request."""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client may hang up at any time."""

    @contextlib.contextmanager
    def counting(self, request):
        """Gives how the request is to fail, or None."""
        with self.lock:
            self.requests += 1
            self.log.append(request)
            self.active += 1
            self.most_at_once = max(self.most_at_once, self.active)
            failure = None
            if self._retries_due[request] and self.fail_every != 1:
                self._retries_due[request] -= 1
            elif self.fail_every:
                self._first_tries += 1
                if self._first_tries % self.fail_every == 0:
                    failure = self.failures[self.failed % len(self.failures)]
                    self.failed += 1
                    self._retries_due[request] += 1
        try:
            yield failure
        finally:
            with self.lock:
                self.active -= 1


class Handler(http.server.SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        server = self.server
        with server.counting((self.command, self.path, self.headers["Range"])) as failure:
            time.sleep(server.latency)
            if failure == "drop":
                self.close_connection = True
            elif isinstance(failure, int):
                self.send_error(failure)
            elif server.refusal:
                self.send(*server.refusal)
            elif (server.token and self.headers["Authorization"] != server.token) or (
                self.command == "HEAD" and not server.head
            ):
                self.send_error(403)
            else:
                self.answer(is_short=failure == "short")

    do_HEAD = do_GET

    def answer(self, is_short):
        if os.path.isfile(path := self.translate_path(self.path)):
            self.send_file(path, is_short)
        else:
            getattr(super(), f"do_{self.command}")()

    def send(self, status, content_type, body, headers=()):
        self.send_response(status)
        for name, value in ("Content-Type", content_type), *headers:
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(body.encode())))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body.encode())

    def send_file(self, path, is_short=False):
        server, found = self.server, os.stat(path)
        start, stop = 0, found.st_size
        asked = server.ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        if asked:
            start, stop = int(asked[1]), min(stop, int(asked[2]) + 1)
            if start >= stop:
                return self.send_error(416)
        self.send_response(206 if asked else 200)
        if asked:
            self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{found.st_size}")
        if server.stamps:
            self.send_header("ETag", f'"{found.st_mtime_ns}-{found.st_size}"')
        self.send_header("Content-Type", "application/octet-stream")
        self.send_header("Content-Length", str(stop - start))
        self.end_headers()
        if self.command == "GET":
            with open(path, "rb") as file:
                file.seek(start)
                body = file.read((stop - start) // (2 if is_short else 1))
            with server.lock:
                server.gets += 1
                server.bytes += len(body)
            self.wfile.write(body)
            self.close_connection |= is_short
