"""Time one dbt project through lakesnap and dbt-duckdb: a filtered SQL snapshot, freshness and the four tests.

    python -m scripts.bench.dbt_project --rows 5000000

dbt's time is the `elapsed_time` of its artifacts, which leaves out its start-up and parsing.
"""

import duckdb

from scripts.bench.measure import Cost, Report, arguments, checksum, require_equal, timed, warm, workspace
from scripts.bench.workload import Workload, as_of
from scripts.support.folders import Folder
from scripts.support.projects import SNAPSHOT, Dbt, Lakesnap, write_files

SNAPSHOT_SQL = f"""
{{% snapshot {SNAPSHOT} %}}
{{{{ config(unique_key='id', strategy='timestamp', updated_at='updated_at', hard_deletes='invalidate') }}}}
select * from {{{{ source('raw', 'customers') }}}} where country != 'MX' and score >= 5
{{% endsnapshot %}}
"""
STATUSES = {"values": ["new", "active", "paused", "closed"]}
CITIES = {"to": "source('raw', 'cities')", "field": "city"}
COLUMNS = [
    {"name": "id", "data_tests": ["unique"]},
    {"name": "email", "data_tests": ["not_null"]},
    {"name": "status", "data_tests": [{"accepted_values": {"arguments": STATUSES}}]},
    {"name": "city", "data_tests": [{"relationships": {"arguments": CITIES}}]},
]
FRESHNESS = {"loaded_at_field": "updated_at", "freshness": {"warn_after": {"count": 1, "period": "day"}}}


def main() -> None:
    args = arguments(__doc__, rows=5_000_000).parse_args()
    workload = Workload(args.work, args.rows, seed=args.seed)
    report = Report(f"a dbt project over {args.rows:,} rows", args.json)
    with workspace(args) as folder:
        dbt, lakesnap = Dbt(folder), Lakesnap(args.bin, folder)
        duckdb.execute(f"copy (select 'City ' || range as city from range(3000)) to '{folder}/cities.parquet'")
        tables = [{"name": "customers", "config": FRESHNESS, "columns": COLUMNS}, {"name": "cities"}]
        source = {"name": "raw", "meta": {"external_location": "{name}.parquet"}, "tables": tables}
        write_files(folder, {"models/raw.yml": {"sources": [source]}, "snapshots/snap.sql": SNAPSHOT_SQL})
        lakesnap.configure(Folder.on_disk(folder / "warehouse"), external={"location": "{table}.parquet"})

        def race(task: str, command: list[str], artifact: str, fields: list[str], *ours_only: str) -> None:
            warm(folder)
            ours = timed(lakesnap, *command, *ours_only)
            results = {"lakesnap": lakesnap.artifact(artifact)}
            dbt.run(*command, "--quiet")
            results["dbt-duckdb"] = dbt.artifact(artifact)
            report.add(task, {"lakesnap": ours, "dbt-duckdb": Cost(results["dbt-duckdb"]["elapsed_time"])})
            require_equal({who: [[r[f] for f in fields] for r in found["results"]] for who, found in results.items()})

        for day, task in enumerate(["first load", "daily snapshot"]):
            (folder / "customers.parquet").unlink(missing_ok=True)
            (folder / "customers.parquet").symlink_to(workload.extract(day) / "part-0.parquet")
            dbt.set_clock(as_of(day))
            race(task, ["snapshot"], "run_results.json", ["status"], "--as-of", as_of(day).isoformat())
        (log,) = (folder / "warehouse").rglob("_delta_log")
        require_equal({"lakesnap": checksum(Folder.on_disk(log.parent)), "dbt": checksum(Folder.on_disk(folder))})

        race("freshness", ["source", "freshness"], "sources.json", ["status", "max_loaded_at"])
        for test in ("unique", "not_null", "accepted_values", "relationships"):
            race(test, ["test", "--select", f"test_name:{test}"], "run_results.json", ["status", "failures"])


if __name__ == "__main__":
    main()
