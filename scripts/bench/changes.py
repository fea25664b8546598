"""Time one small change file against a large table, beside delta-merge.

    python -m scripts.bench.changes --rows 10000000 --changes 10000

Nine in ten of the changes update keys spread over the whole table, and the rest are new keys.
"""

from dataclasses import replace

import duckdb

from scripts.bench.measure import (
    Report,
    add_store_arguments,
    arguments,
    checksum,
    linked_store,
    require_equal,
    timed,
    timed_peer,
    workspace,
)
from scripts.bench.peers import Job
from scripts.bench.workload import Workload, as_of, cached, select_list
from scripts.support.folders import Folder
from scripts.support.link import Traffic
from scripts.support.projects import SNAPSHOT, Lakesnap


def main() -> None:
    parser = arguments(__doc__, rows=10_000_000)
    parser.add_argument("--changes", type=int, default=10_000)
    add_store_arguments(parser)
    args = parser.parse_args()

    workload = Workload(args.work, args.rows, seed=args.seed)
    numbers = f"""
        select n, 1 as changed from (
            (from range({args.rows}) t(n) order by hash(n, {args.seed}) limit {args.changes - args.changes // 10})
            union all from range({args.rows}, {args.rows + args.changes // 10})
        ) order by hash(n)"""
    changed = f"select {select_list(workload.shape)} from ({numbers})"
    files = [
        workload.extract(0),
        cached(
            workload.folder / f"{args.changes}-changes",
            lambda out: duckdb.execute(f"copy ({changed}) to '{out}/part-0.parquet'"),
        ),
    ]

    costs = {}
    checksums = {}
    shares = {}
    with workspace(args) as folder, linked_store(args) as (bucket, link):
        lake = bucket or Folder.on_disk(folder)
        linked = lake.through(link.url) if link else lake
        for day, file in enumerate(files):
            Folder.on_disk(file).copy_to(lake / f"day-{day}")
        load = Job(workload, linked / "day-0", linked / "peer" / SNAPSHOT, "timestamp", as_of(0), True, "ignore")
        for name, vectors in {"lakesnap": False, "lakesnap-vectors": True}.items():
            lakesnap = Lakesnap(args.bin, folder / name)
            config = {"extract": "changes", "deletion_vectors": vectors, **load.config}
            lakesnap.define(linked / name, f"{lake.url}/{name}/log/", **config)
            for day, file in enumerate(files):
                table_bytes = sum((lake / name / SNAPSHOT).files().values())
                Folder.on_disk(file).copy_to(lake / name / f"log/{day}")
                costs[name] = timed(lakesnap, "snapshot", "--as-of", as_of(day).isoformat())
                traffic = link.take_traffic() if link else Traffic()
            shares[name] = f"{(traffic.down + traffic.up) / table_bytes:.1%}"
            checksums[name] = checksum(lake / name / SNAPSHOT)
        timed_peer("delta-merge", load)
        change = replace(load, source=linked / "day-1", as_of=as_of(1), is_first=False)
        costs["delta-merge"] = timed_peer("delta-merge", change)
        checksums["delta-merge"] = checksum(lake / "peer" / SNAPSHOT)
    require_equal(checksums)
    Report(f"a table of {args.rows:,} rows", args.json).add(f"{args.changes:,} changes", costs)
    if link:
        print(f"  bytes moved, as a share of the table: {shares}")


if __name__ == "__main__":
    main()
