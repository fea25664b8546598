"""A scheduler and its executors, as processes on loopback."""

import hashlib
import os
import re
import ssl
import subprocess
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from scripts.support.projects import Tool
from scripts.support.servers import START_SECONDS

TOKEN_FILE = ".local/state/lakesnap/cluster-token"


def user_agent(token: str) -> str:
    """A call shows its token in this header."""
    return f"lakesnap/{hashlib.sha256(token.encode()).hexdigest()}"


@dataclass
class Cluster:
    server: Tool
    address: str = ""
    processes: list[subprocess.Popen[str]] = field(default_factory=list)
    authority: Path | None = None
    """Signed the servers' certificates, if they have TLS."""
    executor_addresses: list[str] = field(default_factory=list)

    @property
    def token(self) -> str:
        env = os.environ | self.server.env
        return env.get("LAKESNAP_CLUSTER_TOKEN") or Path(env["HOME"], TOKEN_FILE).read_text()

    @property
    def flags(self) -> list[str]:
        return ["--cluster", f"df://{self.address}", *(["--tls-ca", str(self.authority)] if self.authority else [])]

    @property
    def executors(self) -> list[subprocess.Popen[str]]:
        return self.processes[1:]

    def start(self, server: Tool, *arguments: object) -> str:
        """Starts a process, and gives the address that it listens on."""
        process = server.start("cluster", *arguments)
        self.processes.append(process)
        assert process.stdout
        line = process.stdout.readline()
        if " listening on " not in line:
            raise RuntimeError(f"{process.args!r} did not start: {process.communicate()[1]}")
        return line.split()[-1]

    def add_executor(self, *flags: object, server: Tool | None = None) -> None:
        before = self.registered()
        address = self.start(server or self.server, "executor", "--scheduler", self.address, *flags)
        self.executor_addresses.append(address)
        deadline = time.monotonic() + START_SECONDS
        while self.registered() <= before:
            if time.monotonic() > deadline:
                raise RuntimeError("an executor did not register")
            time.sleep(0.05)

    def registered(self) -> int:
        url = f"{'https' if self.authority else 'http'}://{self.address}/readyz"
        request = urllib.request.Request(url, headers={"User-Agent": user_agent(self.token)})
        context = ssl.create_default_context(cafile=self.authority) if self.authority else None
        try:
            with urllib.request.urlopen(request, timeout=5, context=context) as reply:
                return int(reply.read().split()[1])
        except urllib.error.HTTPError:
            return 0

    def peaks_mb(self) -> list[float]:
        """Each executor's peak resident memory so far."""
        status = (Path(f"/proc/{process.pid}/status").read_text() for process in self.executors)
        return [int(re.findall(r"VmHWM:\s*(\d+)", text)[0]) / 1024 for text in status]


@contextmanager
def cluster(
    binary: Path,
    folder: Path,
    options: Mapping[str, str],
    executors: int = 2,
    *flags: str,
    env: Mapping[str, str] | None = None,
    tls: Mapping[str, Path] | None = None,
) -> Iterator[Cluster]:
    """The executors get the storage `options` through their environment, and the scheduler gets none.

    `tls` has the file of each flag that both take.
    """
    folder.mkdir(parents=True, exist_ok=True)
    program, shared = [str(binary.resolve())], {"TMPDIR": str(folder), **(env or {})}
    tls_flags = [f"{flag}={path}" for flag, path in (tls or {}).items()]
    server = Tool(program, folder, shared | {name.upper(): value for name, value in options.items()})
    started = Cluster(server, authority=(tls or {}).get("--tls-ca"))
    try:
        started.address = started.start(Tool(program, folder, shared), "scheduler", "--bind", "127.0.0.1:0", *tls_flags)
        for _ in range(executors):
            started.add_executor(*flags, *tls_flags)
        yield started
    finally:
        for process in started.processes:
            process.kill()
            process.communicate()
