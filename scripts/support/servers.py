"""Real object stores, started on loopback for the length of a `with` block."""

from __future__ import annotations

import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from scripts.support.folders import Folder

START_SECONDS = 120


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
