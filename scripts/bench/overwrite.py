"""Time a daily run in which an overwritten column changes in every row, beside delta-rs MERGE.

    python -m scripts.bench.overwrite --rows 4400000

The other columns change as they do in the race.
"""

from functools import partial
from pathlib import Path

import duckdb

from scripts.bench.measure import (
    SAMPLED,
    Report,
    add_store_arguments,
    arguments,
    checksum,
    linked_store,
    require_equal,
    timed,
    timed_peer,
    warm,
    workspace,
)
from scripts.bench.peers import Job
from scripts.bench.workload import SHAPES, Workload, as_of, cached, day_folder
from scripts.support.folders import Folder
from scripts.support.projects import SNAPSHOT, Lakesnap

COLUMN = "last_login_at"


def write_with_logins(workload: Workload, day: int, out: Path) -> None:
    login = f"timestamp '{as_of(day)}' - to_seconds((hash(id, {day}) % 80000)::bigint) as {COLUMN}"
    rows = f"read_parquet('{workload.extract(day)}/*.parquet', hive_partitioning=false)"
    duckdb.sql(f"copy (select *, {login} from {rows}) to '{out}/part-0.parquet' (compression snappy)")


def main() -> None:
    parser = arguments(__doc__, rows=4_400_000)
    parser.add_argument("--shape", choices=SHAPES, default="customers")
    parser.add_argument("--strategy", choices=["timestamp", "check"], default="timestamp")
    add_store_arguments(parser)
    args = parser.parse_args()

    workload = Workload(args.work, args.rows, args.shape, seed=args.seed)
    report = Report(f"{args.shape}, {args.rows:,} rows, {args.strategy}, with `{COLUMN}` overwritten", args.json)
    with workspace(args) as folder, linked_store(args) as (bucket, link):
        lake = bucket or Folder.on_disk(folder)
        linked = lake.through(link.url) if link else lake
        lakesnap = Lakesnap(args.bin, folder)
        for day, task in enumerate(["first load", "daily run"]):
            extract = cached(workload.folder / f"logins-{day_folder(day)}", partial(write_with_logins, workload, day))
            source = Folder.on_disk(extract)
            if bucket:
                source.copy_to(bucket / day_folder(day))
                source = linked / day_folder(day)
            warm(extract)
            job = Job(workload, source, linked / "peer", args.strategy, as_of(day), day == 0, overwritten=COLUMN)
            lakesnap.define(linked / "ours", f"{source.url}/", overwrite_cols=[COLUMN], **job.config)
            ours = timed(lakesnap, "snapshot", "--as-of", as_of(day).isoformat())
            report.add(task, {"lakesnap": ours, "delta-merge": timed_peer("delta-merge", job)})
        columns = {**SAMPLED, COLUMN: "epoch_us({})"}
        require_equal({name: checksum(lake / name, columns) for name in (f"ours/{SNAPSHOT}", "peer")})


if __name__ == "__main__":
    main()
