"""What every benchmark shares: its flags, timing a process, comparing tables and reporting."""

import argparse
import json
import os
import pickle
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import duckdb

from scripts.bench.peers import Job
from scripts.support.folders import Folder
from scripts.support.link import Link, link_to
from scripts.support.projects import SNAPSHOT, Tool
from scripts.support.servers import minio, tool
from scripts.support.tables import open_table, scan

ROOT = Path(__file__).parents[2]
MB = 2**20
LINK_MB = 10**6
"""Networks count in powers of ten."""
SAMPLED_DATA = {"id": "{}", "email": "{}", "street": "{}", "status": "{}", "balance": "{}::decimal(12, 2)"}
SAMPLED = SAMPLED_DATA | {"dbt_scd_id": "{}", "dbt_valid_from": "epoch_us({})", "dbt_valid_to": "epoch_us({})"}
"""The columns that a checksum covers, each with the SQL that makes its type the same for every contender."""


def arguments(description: str | None, rows: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--bin", type=Path, default=ROOT / "target/release/lakesnap")
    parser.add_argument("--rows", type=int, default=rows)
    parser.add_argument("--seed", type=int, default=0)
    cache = Path(tempfile.gettempdir()) / "lakesnap-race"
    parser.add_argument("--work", type=lambda path: Path(path).resolve(), default=cache, help="keeps the extracts")
    parser.add_argument("--keep", action="store_true", help="leave the tables and projects in place")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    return parser


def add_store_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--store", choices=["disk", "minio"], default="disk", help="holds the extracts and the table")
    parser.add_argument("--bandwidth", type=float, default=100, metavar="MB/S", help="of the link to MinIO, each way")
    parser.add_argument("--delay", type=float, default=20, metavar="MS", help="that the link adds to each request")


@contextmanager
def linked_store(args: argparse.Namespace) -> Iterator[tuple[Folder, Link] | tuple[None, None]]:
    """A bucket and the link that contenders reach it by, unless the store is the disk."""
    if args.store == "disk":
        yield None, None
        return
    with minio() as bucket, link_to(bucket.server, args.bandwidth * LINK_MB, args.delay / 1000) as link:
        yield bucket, link


@contextmanager
def workspace(args: argparse.Namespace) -> Iterator[Path]:
    """An empty folder beside the extracts."""
    args.work.mkdir(parents=True, exist_ok=True)
    if args.keep:
        kept = tempfile.mkdtemp(prefix="tables-", dir=args.work)
        print(f"keeping {kept}", file=sys.stderr)
        yield Path(kept)
    else:
        with tempfile.TemporaryDirectory(prefix="tables-", dir=args.work) as folder:
            yield Path(folder)


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_mb: float | None = None


def _run_measured(program: Tool, *arguments: object) -> tuple[Cost, str, str]:
    os.sync()
    with tempfile.NamedTemporaryFile("r") as peak:
        # A child's own peak would start from this process's, so GNU time stands between them.
        wrapped = Tool([tool("time"), "-f", "%M", "-o", peak.name, *program.program], program.folder, program.env)
        start = time.perf_counter()
        process = wrapped.start(*arguments)
        stdout, stderr = process.communicate()
        seconds = time.perf_counter() - start
        if process.returncode:
            sys.exit(f"{process.args!r} failed:\n{stdout}{stderr}")
        return Cost(seconds, int(peak.read()) / 1024), stdout, stderr


def timed(program: Tool, *arguments: object) -> Cost:
    """The wall time and peak resident memory of one whole process."""
    return _run_measured(program, *arguments)[0]


def timed_with_log(program: Tool, *arguments: object) -> tuple[Cost, str]:
    cost, _, stderr = _run_measured(program, *arguments)
    return cost, stderr


def timed_peer(name: str, *jobs: Job) -> Cost:
    """The seconds that a peer's engine worked on the jobs, and its process's peak memory."""
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(pickle.dumps(jobs))
        cost, stdout, _ = _run_measured(Tool([sys.executable, "-m", "scripts.bench.peers"], ROOT), name, file.name)
    return Cost(float(stdout.split()[-1]), cost.peak_mb)


def warm(extract: Path) -> None:
    """Read an extract into the page cache, or the first contender alone would pay for fetching it from disk."""
    for path in filter(Path.is_file, extract.rglob("*")):
        with path.open("rb") as file:
            while file.read(MB):
                pass


def checksum_sql(relation: str, columns: Mapping[str, str] = SAMPLED) -> str:
    values = ", ".join(sql.format(name) for name, sql in columns.items())
    return f"select count(*), sum(hash({values})) from {relation}"


def checksum(table: Folder, columns: Mapping[str, str] = SAMPLED, where: str = "true") -> list[int]:
    """The row count and an order-free hash of a Delta table, or of the DuckDB database in that folder."""
    database = Path(table.path, "db.duckdb")
    is_delta = not (table.is_local and database.exists())
    with duckdb.connect() if is_delta else duckdb.connect(database, read_only=True) as db:
        relation = SNAPSHOT
        if is_delta:
            delta = open_table(table)
            if table.is_local and "deletionVectors" not in (delta.protocol().reader_features or []):
                relation = f"read_parquet({delta.file_uris()}, hive_partitioning=false, union_by_name=true)"
            else:
                db.register(SNAPSHOT, scan(table, ", ".join({**SAMPLED, **columns})))
        return list(db.sql(checksum_sql(f"{relation} where {where}", columns)).fetchall()[0])


def require_equal(results: Mapping[str, object]) -> None:
    first = next(iter(results.values()))
    if any(result != first for result in results.values()):
        sys.exit(f"the results differ: {results}")


class Report:
    """Prints each task's contenders on one line, with how many times faster the first of them was."""

    def __init__(self, title: str, path: Path | None) -> None:
        print(title, flush=True)
        self.path = path
        self.tasks: dict[str, object] = {}

    def add(self, task: str, costs: Mapping[str, Cost]) -> None:
        ours = next(iter(costs.values()))
        cells = [
            f"{name} {cost.seconds:.3f} s"
            + (f" {cost.peak_mb:.0f} MB" if cost.peak_mb else "")
            + (f" ({cost.seconds / ours.seconds:.1f}x)" if cost is not ours else "")
            for name, cost in costs.items()
        ]
        print(f"  {task:<18}" + " | ".join(cells), flush=True)
        self.tasks[task] = {name: asdict(cost) for name, cost in costs.items()}
        write_json(self.path, self.tasks)


def write_json(path: Path | None, figures: object) -> None:
    if path:
        path.write_text(json.dumps(figures, indent=2) + "\n")
