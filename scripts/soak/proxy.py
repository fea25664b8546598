"""A loopback proxy before an object store that fails chosen requests."""

import socket
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from enum import Enum
from http.server import BaseHTTPRequestHandler

from scripts.support.servers import Reply, exchange, http_server, request_body

SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>"


class Fault(Enum):
    RESET = "resets the connection"
    BUSY = "answers 503"
    STALL = "never answers"
    LOST_REPLY = "resets the connection once the request has taken effect"
    BUSY_AFTER = "answers 503 once the request has taken effect"
    CUT_REPLY = "resets the connection half-way through the reply"
    UNCONDITIONAL = "drops the conditional headers"


@dataclass
class Proxy:
    upstream: str
    choose: Callable[[int], Fault | None]
    """The fault for a request, by its number."""
    url: str = ""
    requests: int = 0
    before_copy: Callable[[], object] = lambda: None
    refuses_copies: bool = False
    copies: int = 0
    """How many ranged copies the store has made."""
    injected: list[str] = field(default_factory=list)
    lock: threading.Lock = field(default_factory=threading.Lock)

    def next_fault(self, request: str) -> Fault | None:
        with self.lock:
            self.requests += 1
            fault = self.choose(self.requests - 1)
            if fault:
                self.injected.append(f"{request}: {fault.value}")
            return fault


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    proxy: Proxy

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def relay(self) -> None:
        body = request_body(self)
        fault = self.proxy.next_fault(f"{self.command} {self.path}")
        if fault is Fault.STALL:
            self.rfile.read()  # Ends when the client gives up.
        if fault in (Fault.STALL, Fault.RESET):
            return self.reset()
        busy = (503, [("Content-Length", str(len(SLOW_DOWN)))], SLOW_DOWN)
        reply = busy if fault is Fault.BUSY else self.forward(body, fault is Fault.UNCONDITIONAL)
        if fault is Fault.LOST_REPLY:
            return self.reset()
        status, headers, content = busy if fault is Fault.BUSY_AFTER else reply
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content[: len(content) // 2] if fault is Fault.CUT_REPLY else content)
        if fault is Fault.CUT_REPLY:
            self.reset()

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def forward(self, body: bytes, unconditional: bool) -> Reply:
        headers = dict(self.headers.items())
        if unconditional:
            # The signature covers the conditions, so the request goes unsigned, to a bucket that allows it.
            headers = {k: v for k, v in headers.items() if not k.lower().startswith(("if-", "authorization", "x-amz"))}
        is_copy = "x-amz-copy-source" in headers or "x-ms-copy-source" in headers
        if is_copy and self.proxy.refuses_copies:
            return (501, [("Content-Length", "0")], b"")
        if is_copy:
            self.proxy.before_copy()
        reply = exchange(self.proxy.upstream, self.command, self.path, body, headers)
        self.proxy.copies += is_copy and reply[0] in (200, 201)
        return reply

    def reset(self) -> None:
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.close()
        self.close_connection = True


@contextmanager
def proxy(upstream: str, choose: Callable[[int], Fault | None], refuses_copies: bool = False) -> Iterator[Proxy]:
    state = Proxy(upstream, choose, refuses_copies=refuses_copies)
    with http_server(type("BoundHandler", (Handler,), {"proxy": state})) as state.url:
        yield state
