"""A scheduler and its executors, as processes on loopback."""

import re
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


@dataclass
class Cluster:
    server: Tool
    address: str = ""
    processes: list[subprocess.Popen[str]] = field(default_factory=list)

    @property
    def flags(self) -> list[str]:
        return ["--cluster", f"df://{self.address}"]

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
        self.start(server or self.server, "executor", "--scheduler", self.address, *flags)
        deadline = time.monotonic() + START_SECONDS
        while self.registered() <= before:
            if time.monotonic() > deadline:
                raise RuntimeError("an executor did not register")
            time.sleep(0.05)

    def registered(self) -> int:
        try:
            with urllib.request.urlopen(f"http://{self.address}/readyz", timeout=5) as reply:
                return int(reply.read().split()[1])
        except urllib.error.HTTPError:
            return 0

    def peaks_mb(self) -> list[float]:
        """Each executor's peak resident memory so far."""
        status = (Path(f"/proc/{process.pid}/status").read_text() for process in self.executors)
        return [int(re.findall(r"VmHWM:\s*(\d+)", text)[0]) / 1024 for text in status]


@contextmanager
def cluster(
    binary: Path, folder: Path, options: Mapping[str, str], executors: int = 2, *flags: str
) -> Iterator[Cluster]:
    """The executors get the storage `options` through their environment, and the scheduler gets none."""
    folder.mkdir(parents=True, exist_ok=True)
    program, scratch = [str(binary.resolve())], {"TMPDIR": str(folder)}
    started = Cluster(Tool(program, folder, scratch | {name.upper(): value for name, value in options.items()}))
    try:
        started.address = started.start(Tool(program, folder, scratch), "scheduler", "--bind", "127.0.0.1:0")
        for _ in range(executors):
            started.add_executor(*flags)
        yield started
    finally:
        for process in started.processes:
            process.kill()
            process.communicate()
