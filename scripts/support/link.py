"""A network link before a server on loopback: a set bandwidth each way, a delay for each request, and counts."""

import math
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

METHODS = (b"GET /", b"PUT /", b"POST /", b"HEAD /", b"DELETE /")
LARGEST_BLOCK = 256 << 10
BURST_SECONDS = 0.003
"""A thread that oversleeps may catch up by this much, as a queue before a real link would have kept it busy."""


@dataclass(frozen=True)
class Traffic:
    down: int = 0
    up: int = 0
    requests: int = 0


class Direction:
    """One way of the link, which all connections share."""

    def __init__(self, bytes_per_second: float) -> None:
        self.bytes_per_second = bytes_per_second
        self.carried = 0
        self.free_at = 0.0
        self.lock = threading.Lock()

    def carry(self, size: int) -> None:
        with self.lock:
            self.carried += size
            self.free_at = max(self.free_at, time.monotonic() - BURST_SECONDS) + size / self.bytes_per_second
            wait = self.free_at - time.monotonic()
        if wait > 0:
            time.sleep(wait)


class Link:
    def __init__(self, url: str, server: str, bytes_per_second: float, delay_seconds: float) -> None:
        self.url = url
        self.server = urlsplit(server)
        self.delay_seconds = delay_seconds
        self.block_bytes = int(min(LARGEST_BLOCK, bytes_per_second / 100))
        self.down = Direction(bytes_per_second)
        self.up = Direction(bytes_per_second)
        self.requests: list[tuple[float, bytes]] = []
        """When each request came, and its first line."""

    def take_traffic(self) -> Traffic:
        """What has crossed since the last call, with HTTP's own bytes."""
        traffic = Traffic(self.down.carried, self.up.carried, len(self.requests))
        self.down.carried = self.up.carried = 0
        self.requests = []
        return traffic

    def serve(self, listener: socket.socket) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=self._connect, args=[listener.accept()[0]], daemon=True).start()

    def _connect(self, client: socket.socket) -> None:
        with client, socket.create_connection((self.server.hostname, self.server.port or 80)) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            replies = threading.Thread(target=self._relay, args=[server, client, self.down], daemon=True)
            replies.start()
            self._relay(client, server, self.up)
            replies.join()

    def _relay(self, source: socket.socket, target: socket.socket, direction: Direction) -> None:
        block = bytearray(self.block_bytes)
        with suppress(OSError):
            while size := source.recv_into(block):
                # A client waits for each reply, so a request always starts a block.
                if direction is self.up and block.startswith(METHODS):
                    self.requests.append((time.monotonic(), bytes(block[: block.find(b" HTTP/", 0, size)])))
                    time.sleep(self.delay_seconds)
                direction.carry(size)
                target.sendall(memoryview(block)[:size])
        for end in (source, target):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


@contextmanager
def link_to(server: str, bytes_per_second: float = math.inf, delay_seconds: float = 0) -> Iterator[Link]:
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        link = Link(f"http://127.0.0.1:{listener.getsockname()[1]}", server, bytes_per_second, delay_seconds)
        threading.Thread(target=link.serve, args=[listener], daemon=True).start()
        try:
            yield link
        finally:
            # Closing alone would not wake the thread that accepts.
            with suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)
