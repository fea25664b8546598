"""Time an erasure of many keys beside a daily run, and then an erasure of columns and a new mask.

    python -m scripts.bench.erasure --rows 10000000 --keys 5000

The keys are spread over the whole table, and the files of every earlier day are still there.
"""

import random
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from scripts.bench.measure import Cost, Report, add_store_arguments, arguments, linked_store, timed, workspace
from scripts.bench.workload import Workload, as_of
from scripts.support.folders import Folder
from scripts.support.projects import SNAPSHOT, Lakesnap, strategy_config
from scripts.support.tables import scan


def main() -> None:
    parser = arguments(__doc__, rows=10_000_000)
    parser.add_argument("--keys", type=int, default=5000)
    parser.add_argument("--days", type=int, default=3)
    parser.add_argument("--strategy", choices=["timestamp", "check"], default="timestamp")
    add_store_arguments(parser)
    args = parser.parse_args()

    workload = Workload(args.work, args.rows, seed=args.seed)
    keys = random.Random(args.seed).sample(range(args.rows), 2 * args.keys)
    report = Report(f"a table of {args.rows:,} keys over {args.days} days, {args.strategy}", args.json)
    with workspace(args) as folder, linked_store(args) as (bucket, link):
        lake = bucket or Folder.on_disk(folder)
        linked = lake.through(link.url) if link else lake
        lakesnap = Lakesnap(args.bin, folder)
        lakesnap.env["LAKESNAP_MASK_KEY"] = "the key of the masks"
        config = {"unique_key": "id", "hard_deletes": "invalidate", **strategy_config(args.strategy)}
        for day in range(args.days):
            extract = Folder.on_disk(workload.extract(day))
            if bucket:
                extract.copy_to(bucket / f"day-{day}")
            snapshot = {"name": SNAPSHOT, "relation": f"{(bucket / f'day-{day}' if bucket else extract).url}/"}
            lakesnap.configure(linked, snapshots=[snapshot | {"config": config}])
            daily = timed(lakesnap, "snapshot", "--as-of", as_of(day).isoformat())

        def erase(chosen: Iterable[int], *flags: str) -> Cost:
            (folder / "keys.csv").write_text("\n".join(["id", *map(str, chosen)]))
            return timed(lakesnap, "erase", SNAPSHOT, "--keys-from", "keys.csv", *flags)

        report.add(f"{args.keys:,} keys", {"daily run": daily, "erase": erase(keys[: args.keys])})
        left = scan(lake / SNAPSHOT, "id").read_all()["id"]
        assert not pc.any(pc.is_in(left, pa.array(keys[: args.keys]))).as_py()
        report.add("their emails", {"daily run": daily, "erase": erase(keys[args.keys :], "--columns", "email")})
        masks = [{"name": "email", "mask": "hmac"}]
        lakesnap.configure(linked, snapshots=[snapshot | {"config": config, "columns": masks}])
        mask = timed(lakesnap, "snapshot", "--as-of", as_of(args.days - 1).isoformat())
        report.add("a new mask", {"daily run": daily, "snapshot": mask})


if __name__ == "__main__":
    main()
