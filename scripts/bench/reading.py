"""Time the commands that read and look after a table, beside the same SQL in DuckDB where there is one.

    python -m scripts.bench.reading --rows 10000000

DuckDB is handed the table's live Parquet files, so it never pays for the Delta log. It is timed twice: as a whole
process, like lakesnap, which needs its `duckdb` command; and as the query alone, in a running process. All write their
rows to a Parquet file. With `--store minio`, lakesnap runs alone, beside the time that the bytes it moved would take.
"""

import time
from pathlib import Path

import duckdb

from scripts.bench.measure import (
    LINK_MB,
    SAMPLED_DATA,
    Cost,
    Report,
    add_store_arguments,
    arguments,
    checksum_sql,
    linked_store,
    require_equal,
    timed,
    warm,
    workspace,
)
from scripts.bench.workload import Workload, as_of
from scripts.support.folders import Folder
from scripts.support.projects import SNAPSHOT, Lakesnap, Tool, strategy_config
from scripts.support.servers import tool
from scripts.support.tables import open_table

DAYS = 3
META = "dbt_scd_id, dbt_updated_at, dbt_valid_from, dbt_valid_to"
GROUPED = f"select status, count(*) as versions from {SNAPSHOT} group by status"
VIOLATIONS = f"""
    select id from (
        select id, dbt_valid_from, dbt_valid_to,
            lead(dbt_valid_from) over (partition by id order by dbt_valid_from) as next_from
        from {SNAPSHOT})
    where dbt_valid_to <= dbt_valid_from or next_from < dbt_valid_to
        or (dbt_valid_to is null and next_from is not null)"""


def valid_at(day: int) -> str:
    moment = f"timestamptz '{as_of(day)}+00'"
    return f"(dbt_valid_from <= {moment} and (dbt_valid_to is null or dbt_valid_to > {moment}))"


def duckdb_costs(table: Folder, sql: str, output: Path) -> dict[str, Cost]:
    files = open_table(table).file_uris()
    copy = f"copy (with {SNAPSHOT} as not materialized (from read_parquet({files})) {sql}) to '{output}'"
    warm(Path(table.path))
    costs = {"duckdb command": timed(Tool([tool("duckdb")], output.parent), "-no-stdin", "-c", copy)}
    with duckdb.connect() as db:
        start = time.perf_counter()
        db.execute(copy)
        return costs | {"duckdb query": Cost(time.perf_counter() - start)}


def main() -> None:
    parser = arguments(__doc__, rows=10_000_000)
    add_store_arguments(parser)
    args = parser.parse_args()
    workload, key = Workload(args.work, args.rows, seed=args.seed), args.rows // 2
    report = Report(f"a table of {args.rows:,} keys over {DAYS} days", args.json)
    first, middle, last = (as_of(day).isoformat() for day in range(DAYS))
    with workspace(args) as folder, linked_store(args) as (bucket, link):
        lake = bucket.through(link.url) if bucket and link else Folder.on_disk(folder)
        lakesnap, ours, theirs = Lakesnap(args.bin, folder), folder / "ours.parquet", folder / "theirs.parquet"
        config = {"unique_key": "id", "hard_deletes": "invalidate", **strategy_config("timestamp")}
        for day in range(DAYS):
            table = lakesnap.define(lake, f"{workload.extract(day)}/", **config)
            lakesnap.run("snapshot", "--as-of", as_of(day).isoformat())

        def measure(*arguments: object) -> dict[str, Cost]:
            if not link:
                warm(Path(table.path))
                return {"lakesnap": timed(lakesnap, *arguments)}
            link.take_traffic()
            cost = timed(lakesnap, *arguments)
            traffic = link.take_traffic()
            seconds = max(traffic.down, traffic.up) / LINK_MB / args.bandwidth
            return {"lakesnap": cost, f"the bytes of its {traffic.requests} requests": Cost(seconds)}

        diff = f"""
            select coalesce(a.id, b.id) as id, a as before, b as after
            from (from {SNAPSHOT} where {valid_at(0)} and not {valid_at(2)}) a
            full join (from {SNAPSHOT} where {valid_at(2)} and not {valid_at(0)}) b using (id)"""
        # Each task: lakesnap's arguments, DuckDB's SQL, and a digest that is equal for both outputs.
        tasks = {
            "show": (
                [SNAPSHOT, "--as-of", middle],
                f"select * exclude ({META}) from {SNAPSHOT} where {valid_at(1)}",
                checksum_sql("output", SAMPLED_DATA),
            ),
            "history": (
                [SNAPSHOT, str(key)],
                f"from {SNAPSHOT} where id = {key} order by dbt_valid_from",
                checksum_sql("output", SAMPLED_DATA),
            ),
            "diff": (
                [SNAPSHOT, "--from", first, "--to", last],
                diff,
                checksum_sql("(select distinct id from output)", {"id": "{}"}),
            ),
            "query": ([GROUPED], GROUPED, "select status, versions from output order by status"),
        }
        for command, (flags, sql, digest) in tasks.items():
            costs = measure(command, *flags, "--format", "parquet", "--output", ours)
            if not link:
                costs |= duckdb_costs(table, sql, theirs)
                queries = {file.name: f"with output as (from '{file}') {digest}" for file in (ours, theirs)}
                require_equal({name: duckdb.execute(query).fetchall() for name, query in queries.items()})
            report.add(command, costs)
            ours.unlink()

        costs = measure("verify", SNAPSHOT)
        if not link:
            costs |= duckdb_costs(table, VIOLATIONS, theirs)
            require_equal({"lakesnap": [], "duckdb": duckdb.execute(f"from '{theirs}' limit 5").fetchall()})
        report.add("verify", costs)

        alone = [
            ["log", SNAPSHOT],
            ["report", "--output", str(folder / "report.html")],
            ["rollback", SNAPSHOT, "--to", middle],
            ["erase", SNAPSHOT, str(key)],
            ["vacuum", SNAPSHOT, "--retain", "0s"],
        ]
        for command, *flags in alone:
            report.add(command, measure(command, *flags))
        lakesnap.define(lake / "imported", f"{workload.extract(1)}/", **config)
        report.add("import", measure("import", SNAPSHOT, "--from", table.url))


if __name__ == "__main__":
    main()
