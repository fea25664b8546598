"""Daily full extracts of one made-up, mutable table.

Each day about 2% of the rows change, 0.5% are new and 0.2% disappear, all spread uniformly over the key range, so no
file or row group is ever untouched. With a churn of 0, nothing changes at all.
"""

import datetime as dt
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import duckdb
import pyarrow.parquet as pq

FIRST_DAY = dt.date(2025, 1, 1)
SHAPES = ("customers", "uuid", "composite", "wide")
SMALL_FILES = 2000
ONE_ROW_GROUP = "row_group_size 1000000000"
LAYOUTS = {
    "parquet": ("parquet", "compression snappy"),
    "small-files": ("parquet", ""),
    "zstd-one-group": ("parquet", f"compression zstd, {ONE_ROW_GROUP}"),
    "gzip-one-group": ("parquet", f"compression gzip, {ONE_ROW_GROUP}"),
    "csv": ("csv", "format csv"),
    "csv-gz": ("csv.gz", "format csv, compression gzip"),
    "jsonl": ("jsonl", "format json"),
}
"""Each way of saving an extract: its extension, and the options of DuckDB's COPY."""


def day_folder(day: int) -> str:
    return f"dt={FIRST_DAY + dt.timedelta(days=day)}"


def as_of(day: int) -> dt.datetime:
    """The moment the day's extract was taken: after every updated_at in it."""
    return dt.datetime.combine(FIRST_DAY + dt.timedelta(days=day), dt.time(23, 0))


def cached(folder: Path, fill: Callable[[Path], object]) -> Path:
    """Fills a folder once. An interrupted attempt is never taken for a whole one."""
    if not folder.exists():
        draft = folder.with_name(f".{folder.name}")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        fill(draft)
        draft.rename(folder)
    return folder


def select_list(shape: str) -> str:
    """Every column, from a row's number `n` and the day on which it last `changed`."""
    key = {
        "uuid": "md5(n::varchar)::uuid::varchar as id",
        "composite": "'tenant-' || (n % 500) as tenant, n // 500 as id",
    }.get(shape, "n as id")
    columns = f"""{key},
        'Name ' || (hash(n, 'n') % 90000) || ' ' || (hash(n, 's') % 70000) as name,
        'user' || n || '@mail' || (hash(n, 'm') % 200) || '.example' as email,
        (hash(n, changed, 'h') % 9999) || ' Street ' || (hash(n, 't') % 50000) as street,
        'City ' || (hash(n, 'c') % 3000) as city,
        ['US','DE','FR','BR','IN','JP','GB','MX'][1 + (hash(n, 'k') % 8)::int] as country,
        case when hash(n, 'g') % 10 > 0 then 'segment-' || (hash(n, 'e') % 12) end as segment,
        ['new','active','paused','closed'][1 + (hash(n, changed, 'u') % 4)::int] as status,
        ((hash(n, changed, 'b') % 100000000) / 100)::decimal(12, 2) as balance,
        (hash(n, 'r') % 100000) / 1000.0 as score,
        hash(n, 'a') % 5 > 0 as is_verified,
        date '2015-01-01' + (hash(n, 'd') % 3600)::int as signed_up,
        timestamp '{FIRST_DAY}' + to_days(changed::int)
            + to_seconds((hash(n, changed, 'z') % 80000)::bigint) as updated_at"""
    if shape == "wide":
        for i in range(29):
            columns += f""",
                (hash(n, {i}, 'i') % 1000)::int as count_{i},
                (hash(n, {i}, 'f') % 100000) / 100.0 as amount_{i},
                'code-' || (hash(n, {i}, 'x') % 40) as code_{i}"""
    return columns


@dataclass(frozen=True)
class Workload:
    cache: Path
    rows: int
    shape: str = "customers"
    churn: float = 0.02
    seed: int = 0
    layout: str = "parquet"

    @property
    def keys(self) -> list[str]:
        return ["tenant", "id"] if self.shape == "composite" else ["id"]

    @property
    def extension(self) -> str:
        return LAYOUTS[self.layout][0]

    @property
    def folder(self) -> Path:
        return self.cache / f"{self.shape}-{self.rows}-{self.churn}-{self.seed}-{self.layout}"

    def column_types(self) -> dict[str, str]:
        row = f"select {select_list(self.shape)} from (select 0::bigint as n, 0 as changed)"
        return {name: kind for name, kind, *_ in duckdb.execute(f"describe {row}").fetchall()}

    def extract(self, day: int) -> Path:
        """The folder that holds a day's extract, which is generated on first use."""
        return cached(self.folder / day_folder(day), lambda out: self._write(day, out))

    def _write(self, day: int, out: Path) -> None:
        if self.layout == "parquet":
            rows = self._rows_sql(day)
        else:
            plain = replace(self, layout="parquet").extract(day) / "part-0.parquet"
            if self.layout == "small-files":
                table = pq.read_table(plain, partitioning=None)
                size = -(-len(table) // SMALL_FILES)
                for number, start in enumerate(range(0, len(table), size)):
                    pq.write_table(table.slice(start, size), out / f"part-{number:05}.parquet", data_page_version="1.0")
                return
            rows = f"from read_parquet('{plain}', hive_partitioning=false)"
        duckdb.sql("set enable_progress_bar = false")
        duckdb.sql(f"copy ({rows}) to '{out}/part-0.{self.extension}' ({LAYOUTS[self.layout][1]})")

    def _rows_sql(self, day: int) -> str:
        rows, seed, born_daily = self.rows, self.seed, max(1, self.rows // 200)
        busy_days = range(1, day + 1) if self.churn else range(0)
        changed = "".join(
            f", case when hash(n, {d}, {seed}) % 100000 < {int(self.churn * 100000)} then {d} else 0 end"
            for d in busy_days
        )
        alive = "".join(f" and (born >= {d} or hash(n, {d}, {seed}, 'gone') % 1000 >= 2)" for d in busy_days)
        # Only "customers" arrives in key order; the rest come in a new order every day.
        order = "" if self.shape == "customers" else f"order by hash(n, {day}, 'order')"
        return f"""
            with keys as (
                select n, case when n < {rows} then 0 else 1 + (n - {rows}) // {born_daily} end as born
                from range({rows + len(busy_days) * born_daily}) t(n)
            )
            select {select_list(self.shape)}
            from (select n, greatest(born{changed}) as changed from keys where true{alive})
            {order}"""
