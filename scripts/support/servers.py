"""Real object stores and small stand-ins, started on loopback for the length of a `with` block."""

import base64
import hashlib
import http.client
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from scripts.support.folders import Folder

START_SECONDS = 120
Reply = tuple[int, list[tuple[str, str]], bytes]


def tool(name: str) -> str:
    """A program installed beside this Python, or on the PATH."""
    found = shutil.which(name, path=Path(sys.executable).parent) or shutil.which(name)
    if not found:
        raise FileNotFoundError(f"`{name}` is not on the PATH; .ci/run shows how to install it")
    return found


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def serving(command: list[str], probe: Callable[[], object], env: dict[str, str] | None = None) -> Iterator[None]:
    """Runs a server in a temporary folder, and enters once `probe` stops raising `OSError`."""
    with tempfile.TemporaryDirectory(prefix="lakesnap-server-") as folder, Path(folder, "log").open("w") as log:
        server = subprocess.Popen(command, cwd=folder, env=os.environ | (env or {}), stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + START_SECONDS
            while True:
                try:
                    probe()
                    break
                except OSError as error:
                    if server.poll() is not None or time.monotonic() > deadline:
                        raise RuntimeError(f"{command[0]} did not start:\n{Path(log.name).read_text()}") from error
                    time.sleep(0.1)
            yield
        finally:
            server.kill()
            server.wait()


@contextmanager
def minio() -> Iterator[Folder]:
    """An empty bucket in a MinIO server of its own."""
    address = f"127.0.0.1:{free_port()}"
    user, password = f"user{secrets.token_hex(6)}", secrets.token_hex(16)
    env = {"MINIO_ROOT_USER": user, "MINIO_ROOT_PASSWORD": password, "MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}
    options = {
        "aws_endpoint_url": f"http://{address}",
        "aws_access_key_id": user,
        "aws_secret_access_key": password,
        "aws_region": "us-east-1",
        "aws_allow_http": "true",
    }
    bucket = Folder("s3://lake", options)

    def create_bucket() -> None:
        urllib.request.urlopen(f"http://{address}/minio/health/ready", timeout=5).close()
        bucket.fs.create_dir(bucket.path)

    with serving([tool("minio"), "server", "--address", address, "--certs-dir", "certs", "data"], create_bucket, env):
        yield bucket


def signed_request(bucket: Folder, service: str, method: str, path: str, body: str) -> bytes:
    """Calls one of MinIO's APIs that pyarrow lacks, as its owner."""
    owner = "{aws_access_key_id}:{aws_secret_access_key}".format(**bucket.options)
    signing = ["--aws-sigv4", f"aws:amz:{bucket.options['aws_region']}:{service}", "--user", owner]
    digest = f"x-amz-content-sha256: {hashlib.sha256(body.encode()).hexdigest()}"
    request = ["--request", method, "--header", digest, "--data", body, bucket.options["aws_endpoint_url"] + path]
    return subprocess.check_output([tool("curl"), "--silent", "--show-error", "--fail", *signing, *request])


@contextmanager
def azurite() -> Iterator[Folder]:
    """An empty container in Microsoft's emulator of Azure Blob Storage."""
    port, account, key = free_port(), "lakeaccount", base64.b64encode(secrets.token_bytes(64)).decode()
    options = {
        "azure_storage_account_name": account,
        "azure_storage_account_key": key,
        "azure_storage_endpoint": f"http://127.0.0.1:{port}/{account}",
        "azure_allow_http": "true",
    }
    container = Folder("az://lake", options)
    flags = ["--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck", "--silent"]
    command = [tool("azurite-blob"), "--blobHost", "127.0.0.1", "--blobPort", str(port), *flags]
    with serving(
        command, lambda: socket.create_connection(("127.0.0.1", port)).close(), {"AZURITE_ACCOUNTS": f"{account}:{key}"}
    ):
        container.fs.create_dir(container.path)
        yield container


def exchange(server: str, method: str, target: str, body: bytes, headers: Mapping[str, str]) -> Reply:
    """One request, and its reply with a stated length."""
    connection = http.client.HTTPConnection(server.removeprefix("http://"))
    try:
        connection.request(method, target, body, headers)
        reply = connection.getresponse()
        content = reply.read()
    finally:
        connection.close()
    kept = [(name, value) for name, value in reply.getheaders() if name.lower() != "transfer-encoding"]
    if "Content-Length" not in reply.headers:
        kept.append(("Content-Length", str(len(content))))
    return reply.status, kept, content


def request_body(handler: BaseHTTPRequestHandler) -> bytes:
    length = int(handler.headers.get("Content-Length", 0))
    body = handler.rfile.read(length)
    if len(body) < length:
        raise ConnectionAbortedError("the client has gone")
    return body


class Server(ThreadingHTTPServer):
    request_queue_size = 256


@contextmanager
def http_server(handler: Callable[..., BaseHTTPRequestHandler]) -> Iterator[str]:
    """Serves requests from this process, and gives the server's URL."""
    with Server(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
