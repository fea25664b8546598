"""Time a year of daily runs on one table, to see whether a run's cost follows the extract or the table's age.

    python -m scripts.bench.age --rows 1000000 --days 365

The untimed `vacuum` that keeps the disk from filling runs every 30 days, and only the last three extracts are kept.
At the end those are replayed. The table must then hold as many versions as the generator made, and its open versions
must be the last extract.
"""

import shutil
import statistics
from itertools import islice

import duckdb

from scripts.bench import series
from scripts.bench.measure import (
    SAMPLED_DATA,
    arguments,
    checksum,
    checksum_sql,
    require_equal,
    timed,
    workspace,
    write_json,
)
from scripts.bench.workload import Workload, as_of
from scripts.support.folders import Folder
from scripts.support.projects import Lakesnap, strategy_config
from scripts.support.tables import open_table

MONTH = 30
WEEK = 7
REPLAYED = 3


def main() -> None:
    parser = arguments(__doc__, rows=1_000_000)
    parser.add_argument("--days", type=int, default=365)
    parser.add_argument("--strategy", choices=["timestamp", "check"], default="check")
    parser.add_argument("--deletion-vectors", action="store_true")
    args = parser.parse_args()

    with workspace(args) as folder:
        lakesnap = Lakesnap(args.bin, folder)
        extracts = [folder / "extracts" / as_of(day).date().isoformat() for day in range(args.days)]
        config = {"unique_key": "id", "hard_deletes": "invalidate", "deletion_vectors": args.deletion_vectors}
        relation = f"{folder}/extracts/{{as_of}}/"
        table = lakesnap.define(Folder.on_disk(folder), relation, **config, **strategy_config(args.strategy))
        seconds, peaks, live_files = [], [], []
        for day, (rows, versions) in enumerate(
            islice(series.days(Workload(args.work, args.rows, seed=args.seed)), args.days)
        ):
            series.save(rows, extracts[day])
            if day >= REPLAYED:
                shutil.rmtree(extracts[day - REPLAYED])
            cost = timed(lakesnap, "snapshot")
            seconds.append(cost.seconds)
            peaks.append(cost.peak_mb or 0)
            if len(seconds) % MONTH == 0 or len(seconds) == args.days:
                month = seconds[max(1, len(seconds) - MONTH) :]
                live_files.append(len(open_table(table).file_uris()))
                print(
                    f"  day {len(seconds):3}: median {statistics.median(month):.2f} s, worst {max(month):.2f} s, "
                    f"{versions:,} versions in {live_files[-1]} files",
                    flush=True,
                )
                lakesnap.run("vacuum", "--retain", "0s")

        replay = timed(lakesnap, "replay", "--from", extracts[-REPLAYED].name).seconds
        require_equal({"versions made": versions, "versions stored": checksum(table)[0]})
        last = duckdb.execute(checksum_sql(f"'{extracts[-1]}/*.parquet'", SAMPLED_DATA)).fetchall()[0]
        require_equal({"extract": list(last), "open": checksum(table, SAMPLED_DATA, "dbt_valid_to is null")})

    second, early, late = seconds[1], statistics.median(seconds[1 : 1 + WEEK]), statistics.median(seconds[-WEEK:])
    print(
        f"{args.rows:,} rows, {args.strategy}: second run {second:.2f} s, first week {early:.2f} s, "
        f"last week {late:.2f} s ({late / second:.2f}x the second), worst day {max(seconds[1:]) / second:.2f}x, "
        f"peak {max(peaks):.0f} MB, replay of {REPLAYED} days {replay:.2f} s ({replay / late:.2f} daily runs)"
    )
    write_json(args.json, {"seconds": seconds, "replay_s": replay, "peak_mb": peaks, "monthly_live_files": live_files})


if __name__ == "__main__":
    main()
