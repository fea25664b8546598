"""What users run today to keep an SCD2 table, each tuned as a careful user would tune it.

Every peer applies one extract and returns the seconds its engine worked. Interpreter start-up, imports and dbt's
project parsing are not counted. Text extracts come with their columns' types, so no peer spends time on inference.
"""

import datetime as dt
import pickle
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import duckdb
import pyarrow.dataset
from deltalake import write_deltalake

from scripts.bench.workload import Workload
from scripts.support.folders import Folder
from scripts.support.projects import SNAPSHOT, Dbt, strategy_config, write_files
from scripts.support.tables import open_table


@dataclass(frozen=True)
class Job:
    workload: Workload
    source: Folder
    target: Folder
    strategy: str
    as_of: dt.datetime
    is_first: bool
    hard_deletes: str = "invalidate"
    overwritten: str | None = None
    """A further column, which delta-merge updates in every open version."""

    @property
    def keys(self) -> list[str]:
        return self.workload.keys

    @property
    def is_text(self) -> bool:
        return self.workload.extension != "parquet"

    @property
    def has_tombstones(self) -> bool:
        return self.hard_deletes == "new_record"

    @property
    def relation(self) -> str:
        files = f"'{self.source.url}/*.{self.workload.extension}', hive_partitioning=false"
        if not self.is_text:
            return f"read_parquet({files})"
        typed = f"{files}, auto_detect=false, columns={self.workload.column_types()}"
        if self.workload.extension == "jsonl":
            return f"read_json({typed}, format='newline_delimited')"
        return f"read_csv({typed}, header=true)"

    @property
    def now(self) -> str:
        return f"timestamp '{self.as_of}'"

    @property
    def valid_from(self) -> str:
        return "s.updated_at" if self.strategy == "timestamp" else self.now

    @property
    def same_key(self) -> str:
        return " and ".join(f"s.{k} = t.{k}" for k in self.keys)

    @property
    def config(self) -> dict[str, object]:
        """The snapshot's config, which dbt and lakesnap share."""
        key = self.keys[0] if len(self.keys) == 1 else self.keys
        return {"unique_key": key, "hard_deletes": self.hard_deletes, **strategy_config(self.strategy)}


def _versions_sql(job: Job, rows: str) -> str:
    scd_id = " || '|' || ".join([*(f"s.{k}::varchar" for k in job.keys), f"{job.valid_from}::varchar"])
    is_deleted = ", 'False' as dbt_is_deleted" if job.has_tombstones else ""
    return f"""select s.*, md5({scd_id}) as dbt_scd_id, {job.valid_from} as dbt_updated_at,
        {job.valid_from} as dbt_valid_from, null::timestamp as dbt_valid_to{is_deleted} from {rows}"""


def _stage_changes(db: duckdb.DuckDBPyConnection, job: Job, stored: str) -> None:
    """Fills the temp tables `opening` (whole new versions) and `closing` (key, end time)."""
    keys, first, relation = ", ".join(job.keys), job.keys[0], job.relation
    open_rows = f"{stored} where dbt_valid_to is null"
    if job.strategy == "timestamp":
        new_mark, old_mark, changed = "updated_at", "dbt_valid_from", "t.mark < s.mark"
    else:
        new_mark = old_mark = f"hash({', '.join(job.workload.column_types())})"
        changed = "t.mark != s.mark"
    gone = ""
    if job.has_tombstones:
        gone, changed = ", dbt_is_deleted = 'True' as gone", f"({changed} or t.gone)"
    absent = f"s.{first} is null and not t.gone" if job.has_tombstones else f"s.{first} is null"

    # Parquet is cheapest read twice, the first time only for keys and marks. Text is cheapest parsed once, so its
    # rows stream through the join, whose hash table must then be built from the other side.
    if job.is_text:
        db.execute("set disabled_optimizers = 'join_order,build_side_probe_side'")
        carried, kept = "*", f"s.* exclude ({keys}, mark),"
        new_rows = f"(select {', '.join(job.workload.column_types())} from changes where in_source) s"
    else:
        carried, kept = keys, ""
        new_rows = f"{relation} s semi join (from changes where in_source) t on {job.same_key}"
    db.execute(f"""
        create temp table changes as
        select {", ".join(f"coalesce(s.{k}, t.{k}) as {k}" for k in job.keys)}, {kept}
            s.{first} is not null as in_source, t.{first} is not null as in_target,
            {f"coalesce(s.mark, {job.now})" if job.strategy == "timestamp" else job.now} as ends
        from (select {carried}, {new_mark} as mark from {relation}) s
        {"left" if job.hard_deletes == "ignore" else "full"} join
            (select {keys}, {old_mark} as mark{gone} from {open_rows}) t on {job.same_key}
        where ({absent}) or (s.{first} is not null and (t.{first} is null or {changed}));
        reset disabled_optimizers;
        create temp table closing as select {keys}, ends from changes where in_target;
        create temp table opening as {_versions_sql(job, new_rows)}""")
    if job.has_tombstones:
        db.execute(f"""
            insert into opening by name
            select t.* replace (md5(dbt_scd_id || '|' || {job.now}::varchar) as dbt_scd_id, 'True' as dbt_is_deleted,
                {job.now} as dbt_updated_at, {job.now} as dbt_valid_from)
            from (from {open_rows}) t semi join (from changes where not in_source) s on {job.same_key}""")


def duckdb_sql(job: Job) -> float:
    """Hand-written SQL on DuckDB's own storage: not Delta, but the fastest thing to beat."""
    Path(job.target.path).mkdir(parents=True, exist_ok=True)
    start = time.perf_counter()
    with duckdb.connect(f"{job.target.path}/db.duckdb") as db:
        if job.is_first:
            db.execute(f"create table {SNAPSHOT} as {_versions_sql(job, job.relation + ' s')}")
        else:
            _stage_changes(db, job, SNAPSHOT)
            db.execute(f"""begin;
                update {SNAPSHOT} t set dbt_valid_to = s.ends from closing s
                where {job.same_key} and t.dbt_valid_to is null;
                insert into {SNAPSHOT} from opening; commit""")
    return time.perf_counter() - start


def delta_merge(job: Job) -> float:
    """DuckDB finds the changed rows, and delta-rs MERGE applies only those."""
    with tempfile.TemporaryDirectory() as download:
        start = time.perf_counter()
        if not job.source.is_local:
            # The extract is read twice, so fetch it once.
            job.source.copy_to(Folder(download))
            job = replace(job, source=Folder(download))
        _merge(duckdb.connect(), job)
        return time.perf_counter() - start


def _merge(db: duckdb.DuckDBPyConnection, job: Job) -> None:
    if job.is_first:
        rows = db.sql(_versions_sql(job, job.relation + " s"))
        write_deltalake(job.target.url, rows.to_arrow_reader(), storage_options=job.target.options or None)
        return
    table = open_table(job.target)
    if job.target.is_local:
        _stage_changes(db, job, f"read_parquet({table.file_uris()})")
    else:
        paths = [uri.removeprefix("s3://") for uri in table.file_uris()]
        db.register("stored", pyarrow.dataset.dataset(paths, filesystem=job.target.fs))
        _stage_changes(db, job, "stored")
    changes = """select *, false as closes from opening union all by name
        select * exclude ends, ends as dbt_valid_to, true as closes from closing"""
    if job.overwritten:
        changes += f""" union all by name select {", ".join(job.keys)}, {job.overwritten}, true as closes
            from {job.relation} s anti join changes t on {job.same_key}"""
    staged = db.sql(changes).to_arrow_table()
    if len(staged) == 0:
        return
    updates = {"dbt_valid_to": "s.dbt_valid_to"}
    if job.overwritten:
        updates[job.overwritten] = f"coalesce(s.{job.overwritten}, t.{job.overwritten})"
    table.merge(
        staged,
        f"{job.same_key} and s.closes and t.dbt_valid_to is null",
        source_alias="s",
        target_alias="t",
        streamed_exec=False,
    ).when_matched_update(updates).when_not_matched_insert(
        {field.name: f"s.{field.name}" for field in table.schema().fields}
    ).execute()


def dbt_duckdb(job: Job) -> float:
    """The real `dbt snapshot`, on DuckDB's own storage."""
    dbt = Dbt(Path(job.target.path))
    dbt.set_clock(job.as_of)
    location = {"external_location": job.relation, "formatter": "template"}
    source = {"name": "raw", "meta": location, "tables": [{"name": "t"}]}
    snapshot = {"name": SNAPSHOT, "relation": "source('raw', 't')", "config": job.config}
    write_files(dbt.folder, {"models/raw.yml": {"sources": [source]}, "snapshots/snap.yml": {"snapshots": [snapshot]}})
    dbt.run("snapshot", "--quiet")
    return float(dbt.artifact("run_results.json")["elapsed_time"])


def spark_merge(job: Job) -> float:
    """PySpark is slow to import, so it is imported only when it runs."""
    from scripts.bench import spark

    return spark.timed_merge(job)


PEERS: dict[str, Callable[[Job], float]] = {
    "dbt-duckdb": dbt_duckdb,
    "duckdb-sql": duckdb_sql,
    "delta-merge": delta_merge,
    "spark-merge": spark_merge,
}

if __name__ == "__main__":
    # A process of its own, so that its peak memory is the peer's.
    jobs = pickle.loads(Path(sys.argv[2]).read_bytes())
    print(sum(map(PEERS[sys.argv[1]], jobs)))
