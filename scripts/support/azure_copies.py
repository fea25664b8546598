"""Put Block From URL, which Azurite lacks, played by a proxy before it.

Azurite still judges the request's signature, and the source's URL and ETag.
"""

import base64
import hmac
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl, urlsplit

from scripts.support.folders import Folder
from scripts.support.servers import Reply, exchange, http_server, request_body


@dataclass
class Copier:
    container: Folder
    url: str = ""
    copies: int = 0

    def answer(self, method: str, target: str, body: bytes, headers: Mapping[str, str]) -> Reply:
        server = self.container.server
        reply = exchange(server, method, target, body, headers)
        if reply[0] != HTTPStatus.NOT_IMPLEMENTED or "x-ms-copy-source" not in headers:
            return reply
        source = urlsplit(headers["x-ms-copy-source"])
        wanted = {"Range": headers["x-ms-source-range"], "If-Match": headers["x-ms-source-if-match"]}
        status, _, block = read = exchange(server, "GET", f"{source.path}?{source.query}", b"", wanted)
        if status != HTTPStatus.PARTIAL_CONTENT:
            return read
        self.copies += 1
        return exchange(server, "PUT", target, block, self._signed(target, len(block), headers["x-ms-version"]))

    def _signed(self, target: str, length: int, version: str) -> dict[str, str]:
        """The headers of a Put Block, under the account's key."""
        account = self.container.options["azure_storage_account_name"]
        key = base64.b64decode(self.container.options["azure_storage_account_key"])
        url = urlsplit(target)
        query = [f"{name}:{value}" for name, value in sorted(parse_qsl(url.query))]
        lines = ["PUT", "", "", str(length), *[""] * 8, f"x-ms-version:{version}", f"/{account}{url.path}", *query]
        signature = base64.b64encode(hmac.digest(key, "\n".join(lines).encode(), "sha256")).decode()
        return {"x-ms-version": version, "Authorization": f"SharedKey {account}:{signature}"}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    copier: Copier

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def relay(self) -> None:
        body = request_body(self)
        status, headers, content = self.copier.answer(self.command, self.path, body, dict(self.headers.items()))
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay


@contextmanager
def with_ranged_copies(container: Folder) -> Iterator[Copier]:
    copier = Copier(container)
    with http_server(type("BoundHandler", (Handler,), {"copier": copier})) as copier.url:
        yield copier
