"""Time a project of many small snapshots: its first run, and a run with nothing new.

python -m scripts.bench.many_snapshots --snapshots 200
"""

import shutil

from scripts.bench.measure import Report, arguments, require_equal, timed, workspace
from scripts.bench.workload import Workload
from scripts.support.folders import Folder
from scripts.support.projects import Lakesnap, strategy_config


def main() -> None:
    parser = arguments(__doc__, rows=1000)
    parser.add_argument("--snapshots", type=int, default=200)
    args = parser.parse_args()
    extract = Workload(args.work, args.rows, seed=args.seed).extract(0)
    names = [f"table_{number}" for number in range(args.snapshots)]
    report = Report(f"{args.snapshots} snapshots of {args.rows:,} rows", args.json)
    with workspace(args) as folder:
        for name in names:
            shutil.copytree(extract, folder / "raw" / name)
        source = {"name": "raw", "external": {"location": "raw/{table}/"}, "tables": [{"name": n} for n in names]}
        snapshots = [
            {"name": n, "relation": f"source('raw', '{n}')", "config": {"unique_key": "id", **strategy_config("check")}}
            for n in names
        ]
        lakesnap, warehouse = Lakesnap(args.bin, folder), Folder.on_disk(folder / "warehouse")
        lakesnap.configure(warehouse, sources=[source], snapshots=snapshots)
        report.add("first run", {"lakesnap": timed(lakesnap, "snapshot")})
        files = warehouse.files()
        report.add("nothing new", {"lakesnap": timed(lakesnap, "snapshot")})
        require_equal({"files before": files, "files after": warehouse.files()})
        require_equal({"snapshots": set(names), "tables": {file.split("/")[0] for file in files if ".parquet" in file}})


if __name__ == "__main__":
    main()
