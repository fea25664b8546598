"""One typed table, exported by another writer each day, must open no version that its data does not have."""

import datetime as dt
import json
import random
from collections.abc import Callable, Iterator
from decimal import Decimal
from operator import itemgetter
from pathlib import Path
from typing import Any

import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake

from scripts.support.folders import Folder
from scripts.support.postgres import Postgres, postgres
from scripts.support.projects import SNAPSHOT, Lakesnap
from scripts.support.samples import moment, parquet
from scripts.support.tables import actions, scan

CONFIG = {"unique_key": "id", "strategy": "check", "check_cols": "all", "hard_deletes": "invalidate"}
SCHEMA = pa.schema(
    {
        "id": pa.int64(),
        "zip": pa.string(),
        "price": pa.decimal128(12, 2),
        "ratio": pa.float64(),
        "sold": pa.bool_(),
        "born": pa.date32(),
        "seen": pa.timestamp("us", "UTC"),
        "note": pa.string(),
        "later": pa.int64(),
    }
)


def row(rng: random.Random, key: int, day: int) -> dict[str, Any]:
    """The first days' values invite a wrong guess at each type, and later ones disprove it."""
    is_late = day > 1 and rng.random() < 0.5
    return {
        "id": key,
        "zip": f"{rng.randrange(10_000):05}" if is_late else str(rng.randrange(10_000, 99_999)),
        "price": Decimal(rng.randrange(10**6)) / 100 if is_late else Decimal(rng.randrange(1000)),
        "ratio": rng.random() * 10 ** rng.randrange(-20, 5) if is_late else rng.randrange(1000) / 100,
        "sold": rng.choice([True, False, None]),
        "born": dt.date(9999, 12, 31) if is_late else dt.date(2000, 1, rng.randint(1, 28)),
        "seen": dt.datetime(2020, 1, 1, tzinfo=dt.UTC) + dt.timedelta(microseconds=rng.randrange(10**13)),
        "note": rng.choice(['say "hi"', "a,b", "two\nlines", None]),
        "later": rng.randrange(100) if is_late else None,
    }


def long_floats(data: pa.Table, path: Path) -> None:
    """As C's `%.17g` prints them, with the row numbers that pandas adds."""
    ratios = pa.array([f"{ratio:.17g}" for ratio in data["ratio"].to_pylist()])
    data = data.set_column(data.column_names.index("ratio"), "ratio", ratios)
    pyarrow.csv.write_csv(data.add_column(0, "", pa.array(range(len(data)))), path.with_suffix(".csv"))


def shuffled_json(data: pa.Table, path: Path) -> None:
    """Leaves out NULLs, and has its keys in reverse."""
    records = (
        {name: value for name, value in reversed(record.items()) if value is not None} for record in data.to_pylist()
    )
    lines = (
        json.dumps(record, default=lambda value: float(value) if isinstance(value, Decimal) else str(value))
        for record in records
    )
    path.with_suffix(".jsonl").write_text("\n".join(lines) + "\n")


def by_duckdb(ending: str) -> Callable[[pa.Table, Path], object]:
    def write(data: pa.Table, path: Path) -> None:
        with duckdb.connect() as database:
            database.register("data", data)
            database.execute(f"copy data to '{path.with_suffix(ending)}'")

    return write


WRITERS: list[Callable[[pa.Table, Path], object]] = [
    lambda data, path: pq.write_table(data, path.with_suffix(".parquet")),
    lambda data, path: pq.write_table(data, path.with_suffix(".parquet"), use_deprecated_int96_timestamps=True),
    lambda data, path: pyarrow.csv.write_csv(data, path.with_suffix(".csv")),
    lambda data, path: pl.DataFrame(data).write_csv(path.with_suffix(".csv")),
    by_duckdb(".csv"),
    by_duckdb(".json"),
    by_duckdb(".parquet"),
    long_floats,
    shuffled_json,
]


@pytest.mark.parametrize("seed", range(12))
def test_writers_that_take_turns_open_only_the_true_versions(
    lakesnap: Lakesnap, disk: Folder, tmp_path: Path, seed: int
) -> None:
    rng = random.Random(seed)
    table = lakesnap.define(disk, f"{tmp_path}/raw/{{as_of}}/", **CONFIG)
    rows: dict[int, dict[str, Any]] = {}
    versions = []
    for day in range(7):
        for key in rng.sample(range(40), 30 if day == 0 else 4):
            rows[key] = row(rng, key, day)
            versions.append((key, moment(day).replace(tzinfo=dt.UTC), rows[key]["zip"], rows[key]["ratio"]))
        folder = tmp_path / "raw" / moment(day).strftime("%Y%m%dT%H%M%S")
        folder.mkdir(parents=True)
        rng.choice(WRITERS)(pa.Table.from_pylist(list(rows.values()), SCHEMA), folder / "part")
        if day == 6 or rng.random() < 0.6:
            lakesnap.run(rng.choice(["snapshot", "backfill"]))
    stored = scan(table).read_all().to_pylist()
    assert sorted((r["id"], r["dbt_valid_from"], str(r["zip"]), float(r["ratio"])) for r in stored) == sorted(versions)


@pytest.fixture(scope="module")
def database() -> Iterator[Postgres]:
    with postgres() as database:
        database.run(r"""
            create table items (id int, cost money, sizes int[], tags text[], blob bytea, sold bool,
                until timestamptz, last date);
            insert into items values
                (1, 1310.4, '{1,4}', array['a b', 'c,"d"', null], '\x00ff', true, 'infinity', '-infinity'),
                (2, -5, '{}', null, '\x4142', true, '2026-06-01 10:00+02', '2026-01-31')""")
        yield database


TYPED = pa.table(
    {
        "id": [1, 2],
        "cost": pa.array([Decimal("1310.40"), Decimal("-5.00")], pa.decimal128(12, 2)),
        "sizes": pa.array([[1, 4], []], pa.list_(pa.int32())),
        "tags": [["a b", 'c,"d"', None], None],
        "blob": [b"\x00\xff", b"AB"],
        "sold": [True, True],
        "until": [dt.datetime.max.replace(tzinfo=dt.UTC), dt.datetime(2026, 6, 1, 8, tzinfo=dt.UTC)],
        "last": [dt.date.min, dt.date(2026, 1, 31)],
    }
)


@pytest.mark.parametrize("is_declared", [False, True])
def test_an_export_moves_from_postgres_copy_to_parquet_and_back(
    lakesnap: Lakesnap, disk: Folder, database: Postgres, is_declared: bool
) -> None:
    types = {"cost": "numeric(12,2)", "sizes": "int[]", "tags": "text[]", "blob": "bytea"} if is_declared else {}
    columns = [{"name": name, "data_type": data_type} for name, data_type in types.items()]
    raw = disk / "raw"
    lakesnap.configure(
        disk, snapshots=[{"name": SNAPSHOT, "relation": f"{raw.url}/{{as_of}}/", "columns": columns, "config": CONFIG}]
    )
    text = database.run("copy items to stdout (format csv, header)").encode()
    raw.write("2026-01-01/items.csv", text)
    raw.write("2026-01-02/items.parquet", parquet(TYPED))
    raw.write("2026-01-03/items.csv", text)
    for command in [
        ["snapshot"],
        ["rollback", SNAPSHOT, "--to", "2026-01-01"],
        ["backfill"],
        ["replay", "--from", "2026-01-02"],
    ]:
        assert "warning" not in lakesnap.run(*command).stderr
    stored = scan(disk / SNAPSHOT).read_all().select(TYPED.column_names).to_pylist()
    assert sorted(stored, key=itemgetter("id")) == TYPED.to_pylist()


def test_a_delta_table_is_a_log_in_the_order_of_its_commits(lakesnap: Lakesnap, disk: Folder) -> None:
    source = disk / "source"
    table = lakesnap.define(disk, source.url, **CONFIG, extract="changes", updated_at="at")
    for number in range(12):
        event = pa.table({"id": [1], "value": [number], "at": [moment(0)], "region": ["eu"]})
        write_deltalake(source.url, event, mode="append", partition_by=["region"])
        if number % 4 == 3:
            DeltaTable(source.url).optimize.compact()
        if number % 3 == 2:
            assert lakesnap.run("snapshot").stderr == ""
    DeltaTable(source.url).delete("value = 0")
    lakesnap.run("snapshot")
    versions = scan(table, "value, dbt_valid_from").read_all().sort_by("dbt_valid_from")
    assert versions["value"].to_pylist() == list(range(12))


def test_int96_in_a_partitioned_delta_source_does_not_wrap(lakesnap: Lakesnap, disk: Folder) -> None:
    source = disk / "source"
    until = [dt.datetime(9999, 12, 31, tzinfo=dt.UTC), dt.datetime(1, 1, 1, tzinfo=dt.UTC)]
    data = pa.table({"id": [1, 2], "until": until, "inside": [{"until": time} for time in until]})
    write_deltalake(source.url, data.append_column("region", [["e u"] * 2]), partition_by=["region"])
    (add,) = actions(source, "add")
    content = parquet(data, use_deprecated_int96_timestamps=True, store_schema=False)
    source.write("spark part.parquet", content)
    commit = [{"remove": add}, {"add": add | {"path": "spark%20part.parquet", "size": len(content)}}]
    source.write(f"_delta_log/{1:020}.json", "\n".join(map(json.dumps, commit)).encode())
    table = lakesnap.define(disk, source.url, **CONFIG)
    lakesnap.run("snapshot")
    assert scan(table, "id, until, inside").read_all().to_pylist() == data.to_pylist()
