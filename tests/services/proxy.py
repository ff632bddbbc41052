"""What stands between dz and a real server in the tests: it counts requests, and spoils those that it is told to."""

import contextlib
import http.client
import re
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote

_CONDITIONS = ("If-Match", "If-None-Match")


class RelayedRequest(NamedTuple):
    sender: str
    method: str
    path: str
    status: int | None  # None if there was no reply.

    @property
    def is_write(self):
        return self.method not in ("GET", "HEAD")


@dataclass
class _Fault:
    kind: int | str
    count: int
    methods: str
    match: str
    after: int


class Proxy(ThreadingHTTPServer):
    """Passes requests to a port of 127.0.0.1 as they are, so that their signatures hold."""

    request_queue_size = 256

    def __init__(self, server_port, host="127.0.0.1"):
        super().__init__((host, 0), _Handler)
        self.target, self.port = server_port, self.server_address[1]
        self.faults, self.log, self.lock = [], [], threading.Lock()
        self.rate, self._next_allowed = None, 0.0
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def server_bind(self):
        # The base class would look its own name up.
        self.socket.bind(self.server_address)
        self.server_address = self.socket.getsockname()

    def handle_error(self, request, client_address):
        """A client that hangs up is no news."""

    def requests(self):
        """Those since the last call."""
        with self.lock:
            log, self.log = self.log, []
        return log

    def fail(self, kind, count=1, *, methods="", match="", after=0):
        """Spoil `count` requests (-1: all) whose path the regex `match` finds, once `after` of them have passed.

        `kind` is an HTTP status, or:
        "down": the connection closes with no reply;
        "cut": it closes half-way through the reply;
        "lost_reply": the request takes effect, and the client hears 500;
        "flip": one bit of the request's body changes;
        "no_conditions": a conditional put is answered with 501;
        "ignore_conditions": a conditional put that the server refuses is answered as if it had succeeded.
        """
        self.faults.append(_Fault(kind, count, methods, match, after))

    def limit_rate(self, requests_a_second):
        """Answer 503 to what comes faster, beyond a burst of five."""
        self.rate = requests_a_second

    def heal(self):
        self.faults, self.rate = [], None

    def fault_for(self, method, path):
        with self.lock:
            if self.rate:
                now = time.monotonic()
                if self._next_allowed > now + 5 / self.rate:
                    return 503
                self._next_allowed = max(now, self._next_allowed) + 1 / self.rate
            for fault in self.faults:
                if fault.count and (not fault.methods or method in fault.methods) and re.search(fault.match, path):
                    fault.after -= 1
                    if fault.after < 0:
                        fault.count -= 1
                        return fault.kind
        return None


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        body = bytearray(self.rfile.read(int(self.headers.get("Content-Length", 0))))
        fault = self.server.fault_for(self.command, unquote(self.path))
        is_conditional = self.command == "PUT" and any(name in self.headers for name in _CONDITIONS)
        if fault == "flip" and body:
            body[len(body) // 2] ^= 1
        if fault == "no_conditions" and is_conditional:
            fault = 501
        status, headers, content = fault if isinstance(fault, int) else None, [], b""
        if status is None and fault != "down":
            with contextlib.suppress(OSError, http.client.HTTPException):
                status, headers, content = self.ask_server(body)
        if fault == "ignore_conditions" and is_conditional and status in (409, 412):
            status, headers, content = 201 if "x-ms-version" in self.headers else 200, [("ETag", '"1"')], b""
        if fault == "lost_reply":
            status, headers, content = 500, [], b""
        with self.server.lock:
            self.server.log.append(RelayedRequest(self.client_address[0], self.command, unquote(self.path), status))
        if status is None:
            self.close_connection = True
            return
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("connection", "keep-alive", "transfer-encoding", "content-length"):
                self.send_header(name, value)
        stated = {name.lower(): value for name, value in headers}.get("content-length", 0)
        self.send_header("Content-Length", stated if self.command == "HEAD" else len(content))
        self.end_headers()
        self.wfile.write(content[: len(content) // 2] if fault == "cut" else content)
        self.close_connection = fault == "cut"

    def ask_server(self, body):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.target, timeout=60)) as connection:
            connection.putrequest(self.command, self.path, skip_host=True, skip_accept_encoding=True)
            for name, value in self.headers.items():
                if name.lower() != "expect":
                    connection.putheader(name, value)
            connection.endheaders(bytes(body))
            reply = connection.getresponse()
            return reply.status, reply.getheaders(), reply.read()

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def log_message(self, *arguments):
        pass
