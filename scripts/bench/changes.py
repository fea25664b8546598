"""Time one small change file against a large table, beside delta-merge.

    python -m scripts.bench.changes --rows 10000000 --changes 10000

Nine in ten of the changes update keys spread over the whole table, and the rest are new keys.
"""

from __future__ import annotations

from dataclasses import replace

import duckdb

from scripts.bench.measure import Report, arguments, checksum, require_equal, timed, timed_peer, workspace
from scripts.bench.peers import Job
from scripts.bench.workload import Workload, as_of, cached, select_list
from scripts.support.folders import Folder
from scripts.support.projects import SNAPSHOT, Lakesnap


def main() -> None:
    parser = arguments(__doc__, rows=10_000_000)
    parser.add_argument("--changes", type=int, default=10_000)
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

    costs, checksums = {}, {}
    with workspace(args) as folder:
        table = Folder.on_disk(folder / "peer" / SNAPSHOT)
        load = Job(workload, Folder.on_disk(files[0]), table, "timestamp", as_of(0), True, "ignore")
        for name, vectors in {"lakesnap": False, "lakesnap-vectors": True}.items():
            lakesnap, log = Lakesnap(args.bin, folder / name), folder / name / "log"
            config = {"extract": "changes", "deletion_vectors": vectors, **load.config}
            ours = lakesnap.define(Folder.on_disk(folder / name), f"{log}/", **config)
            log.mkdir()
            for day, file in enumerate(files):
                (log / f"{day}.parquet").symlink_to(file / "part-0.parquet")
                costs[name] = timed(lakesnap, "snapshot", "--as-of", as_of(day).isoformat())
            checksums[name] = checksum(ours)
        timed_peer("delta-merge", load)
        change = replace(load, source=Folder.on_disk(files[1]), as_of=as_of(1), is_first=False)
        costs["delta-merge"] = timed_peer("delta-merge", change)
        checksums["delta-merge"] = checksum(table)
    require_equal(checksums)
    Report(f"a table of {args.rows:,} rows", args.json).add(f"{args.changes:,} changes", costs)


if __name__ == "__main__":
    main()
