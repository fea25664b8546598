"""A PostgreSQL server of its own on loopback, driven through `psql`."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from scripts.support.servers import free_port, tool

USER = "postgres"


def program(name: str) -> str:
    """Debian keeps the server's programs off the PATH."""
    found = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"))
    return str(found[-1]) if found else tool(name)


@dataclass(frozen=True)
class Postgres:
    port: int

    def run(self, sql: str) -> str:
        """What the statements print, such as the rows of a `COPY ... TO STDOUT`."""
        command = [
            program("psql"),
            "-XqAt",
            "-v",
            "ON_ERROR_STOP=1",
            "-h",
            "127.0.0.1",
            "-p",
            str(self.port),
            "-U",
            USER,
        ]
        done = subprocess.run(command, input=sql, capture_output=True, text=True, env=os.environ | {"PGTZ": "UTC"})
        assert done.returncode == 0, done.stderr
        return done.stdout


@contextmanager
def postgres() -> Iterator[Postgres]:
    # The server refuses to run as root.
    owner = "nobody" if os.geteuid() == 0 else None
    port = free_port()
    with tempfile.TemporaryDirectory(prefix="lakesnap-postgres-") as folder:
        if owner:
            shutil.chown(folder, owner)

        def run(name: str, *arguments: str) -> None:
            subprocess.run(
                [program(name), "-D", "data", *arguments], cwd=folder, user=owner, check=True, stdout=subprocess.DEVNULL
            )

        run("initdb", "--username", USER, "--auth", "trust", "--encoding", "UTF8", "--locale", "C", "--no-sync")
        settings = f"-h 127.0.0.1 -p {port} -k {folder} -c wal_level=logical -c fsync=off"
        run("pg_ctl", "start", "--wait", "--log", "log", "--options", settings)
        try:
            yield Postgres(port)
        finally:
            run("pg_ctl", "stop", "--mode", "immediate")
