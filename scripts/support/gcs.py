"""fake-gcs-server on loopback, behind a proxy that adds the one call that it lacks."""

import json
import secrets
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlencode

from scripts.support.folders import Folder
from scripts.support.installs import installed
from scripts.support.servers import Reply, exchange, free_port, http_server, request_body, serving

BUCKET = "lake"


@dataclass(frozen=True)
class Gcs:
    server: str

    def upload(self, name: str, content: bytes, generation: str | None = None) -> Reply:
        condition = {} if generation is None else {"ifGenerationMatch": generation}
        query = urlencode({"uploadType": "media", "name": name, **condition})
        return exchange(self.server, "POST", f"/upload/storage/v1/b/{BUCKET}/o?{query}", content, {})

    def get(self, path: str) -> bytes:
        with urllib.request.urlopen(f"{self.server}/storage/v1/b/{BUCKET}/{path}", timeout=5) as reply:
            return bytes(reply.read())

    def download(self, prefix: str, target: Path) -> Folder:
        """A copy on disk, made through the JSON API, which lakesnap does not use."""
        copy = Folder.on_disk(target)
        for item in json.loads(self.get(f"o?prefix={prefix}/"))["items"]:
            content = self.get(f"o/{quote(item['name'], safe='')}?alt=media")
            copy.write(item["name"].removeprefix(f"{prefix}/"), content)
        return copy


def proxy_for(gcs: Gcs) -> type[BaseHTTPRequestHandler]:
    """`object_store` writes with the XML API's PUT, which the server has only for signed URLs, and unconditionally."""

    class Proxy(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def put(self, body: bytes) -> Reply:
            if "?" in self.path or "x-goog-copy-source" in self.headers:
                return 501, [("Content-Length", "0")], b""
            name = unquote(self.path.removeprefix(f"/{BUCKET}/"))
            status, headers, content = gcs.upload(name, body, self.headers["x-goog-if-generation-match"])
            if status == 200:
                stored = json.loads(content)
                headers += [("ETag", f'"{stored["etag"]}"'), ("x-goog-generation", stored["generation"])]
            return status, headers, content

        def relay(self) -> None:
            body = request_body(self)
            if self.command == "PUT":
                status, headers, content = self.put(body)
            else:
                passed = {name: value for name, value in self.headers.items() if name.lower() != "host"}
                status, headers, content = exchange(gcs.server, self.command, self.path, body, passed)
            self.send_response_only(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(content)

        do_DELETE = do_GET = do_HEAD = do_POST = do_PUT = relay

        def log_message(self, *_: Any) -> None:
            pass

    return Proxy


@contextmanager
def fake_gcs() -> Iterator[tuple[Gcs, Folder]]:
    """The server, and an empty bucket in it. The folder is for lakesnap only, and its `fs` does not work."""
    port = free_port()
    gcs = Gcs(f"http://127.0.0.1:{port}")
    address = ["-scheme", "http", "-host", "127.0.0.1", "-port", str(port), "-public-host", f"127.0.0.1:{port}"]

    def create_bucket() -> None:
        exchange(gcs.server, "POST", "/storage/v1/b", json.dumps({"name": BUCKET}).encode(), {})

    command = [str(installed("go/bin/fake-gcs-server")), "-backend", "memory", *address]
    with serving(command, create_bucket), http_server(proxy_for(gcs)) as url:
        account = {"client_email": "lakesnap@shop.example", "private_key_id": "1", "private_key": secrets.token_hex(16)}
        key = json.dumps(account | {"gcs_base_url": url, "disable_oauth": True})
        yield gcs, Folder(f"gs://{BUCKET}", {"google_service_account_key": key, "google_allow_http": "true"})
