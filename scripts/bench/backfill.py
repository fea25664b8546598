"""Time `backfill` over daily dumps, beside one `snapshot` per dump and duckdb-sql applying them in turn.

python -m scripts.bench.backfill --rows 1000000 --dumps 60
"""

import argparse
import shutil
from itertools import islice
from pathlib import Path

from scripts.bench import series
from scripts.bench.measure import Cost, Report, arguments, checksum, require_equal, timed, timed_peer, warm, workspace
from scripts.bench.peers import Job
from scripts.bench.workload import Workload, as_of, cached
from scripts.support.folders import Folder
from scripts.support.projects import SNAPSHOT, Lakesnap

RIVALS = ["snapshot", "duckdb-sql"]


def contend(name: str, lakesnap: Lakesnap, jobs: list[Job]) -> Cost:
    if name == "backfill":
        return timed(lakesnap, "backfill", "--to", jobs[-1].as_of.isoformat())
    if name == "snapshot":
        costs = [timed(lakesnap, "snapshot", "--as-of", job.as_of.isoformat()) for job in jobs]
        return Cost(sum(cost.seconds for cost in costs), max(cost.peak_mb or 0 for cost in costs))
    return timed_peer(name, *jobs)


def race(args: argparse.Namespace, workload: Workload, dumps: Path, strategy: str) -> dict[str, Cost]:
    costs, checksums = {}, {}
    with workspace(args) as folder:
        for name in ["backfill", *args.peers]:
            lakesnap, warehouse = Lakesnap(args.bin, folder / name), Folder.on_disk(folder / name)
            table = warehouse / SNAPSHOT
            # Each dump is dated with the very moment that the peer is given.
            jobs = [
                Job(workload, Folder.on_disk(dumps / dump_name(day)), table, strategy, as_of(day), day == 0)
                for day in range(args.dumps)
            ]
            lakesnap.define(warehouse, f"{dumps}/{{as_of}}/", **jobs[0].config)
            warm(dumps)
            costs[name] = contend(name, lakesnap, jobs)
            checksums[name] = checksum(table)
            if not args.keep:
                shutil.rmtree(lakesnap.folder)
    require_equal(checksums)
    return costs


def dump_name(day: int) -> str:
    return f"{as_of(day):%Y%m%dT%H%M%S}"


def main() -> None:
    parser = arguments(__doc__, rows=1_000_000)
    parser.add_argument("--dumps", type=int, default=60)
    parser.add_argument("--strategies", nargs="+", choices=["timestamp", "check"], default=["timestamp", "check"])
    parser.add_argument("--peers", nargs="*", choices=RIVALS, default=RIVALS)
    args = parser.parse_args()
    workload = Workload(args.work, args.rows, seed=args.seed)

    def generate(folder: Path) -> None:
        for day, (rows, _) in enumerate(islice(series.days(workload), args.dumps)):
            series.save(rows, folder / dump_name(day))

    dumps = cached(workload.folder / f"{args.dumps}-dumps", generate)
    report = Report(f"{args.dumps} dumps of {args.rows:,} rows", args.json)
    for strategy in args.strategies:
        report.add(strategy, race(args, workload, dumps, strategy))


if __name__ == "__main__":
    main()
