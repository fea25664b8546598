"""Other engines read our tables, and can trust their statistics."""

import datetime as dt
import json
from collections import Counter
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from deltalake import QueryBuilder

from scripts.support.folders import Folder
from scripts.support.projects import SNAPSHOT, Lakesnap
from scripts.support.samples import Sample, moment, parquet
from scripts.support.tables import actions, as_rows, open_table, rows, scan

META = ["dbt_scd_id", "dbt_updated_at", "dbt_valid_from", "dbt_valid_to"]


def polars_scan(table: Folder) -> pl.LazyFrame:
    return pl.scan_delta(table.url, storage_options=table.options or None)


READERS: dict[str, Callable[[Folder], Any]] = {
    "datafusion": lambda table: scan(table).read_all(),
    "polars": lambda table: polars_scan(table).collect().to_arrow(),
    "pyarrow": lambda table: open_table(table).to_pyarrow_table(engine="pyarrow"),
}


def assert_truthful_statistics(table: Folder) -> None:
    """Of every file that the table has ever held."""
    for add in actions(table, "add"):
        content, stats = table.read(unquote(add["path"])), json.loads(add["stats"])
        data = pq.read_table(pa.BufferReader(content))
        assert (add["size"], stats["numRecords"]) == (len(content), len(data))
        assert {"id", "dbt_valid_from", "dbt_valid_to"} <= stats["nullCount"].keys()
        assert {"id", "dbt_valid_from"} <= stats["minValues"].keys() & stats["maxValues"].keys()
        for name in data.column_names:
            assert_bounds(data[name], *(stats[part].get(name) for part in ("minValues", "maxValues", "nullCount")))


def assert_bounds(column: Any, low: Any, high: Any, nulls: Any) -> None:
    if pa.types.is_struct(column.type):
        for field in column.type:
            assert_bounds(pc.struct_field(column, field.name), *((s or {}).get(field.name) for s in (low, high, nulls)))
        return
    assert nulls in (None, column.null_count)
    for value in column.drop_null().to_pylist():
        parse: Callable[[Any], Any] = type(value)
        if isinstance(value, dt.date):
            parse = value.fromisoformat
        elif isinstance(value, Decimal):
            parse = lambda bound: Decimal(str(bound))  # noqa: E731
        assert low is None or parse(low) <= value
        # The protocol lets a timestamp's upper bound be cut to the millisecond.
        if isinstance(value, dt.datetime):
            value -= dt.timedelta(microseconds=value.microsecond % 1000)
        assert high is None or value <= parse(high)


@pytest.mark.parametrize("deletion_vectors", [False, True])
@pytest.mark.parametrize(("strategy", "hard_deletes"), [("timestamp", "invalidate"), ("check", "new_record")])
def test_every_reader_sees_the_history(
    lakesnap: Lakesnap, store: Folder, strategy: str, hard_deletes: str, deletion_vectors: bool
) -> None:
    sample = Sample(days=14, keys=300, strategy=strategy, hard_deletes=hard_deletes)
    table = lakesnap.define(store, sample.publish(store / "raw"), deletion_vectors=deletion_vectors, **sample.config)
    lakesnap.run("snapshot")

    protocol = open_table(table).protocol()
    assert any(add.get("deletionVector") for add in actions(table, "add")) == deletion_vectors
    assert (protocol.min_reader_version, protocol.min_writer_version) == ((3, 7) if deletion_vectors else (1, 2))
    assert_truthful_statistics(table)
    for day in range(sample.days):
        assert rows(table, version=day) == sample.history(day + 1)

    lakesnap.run("vacuum", SNAPSHOT, "--retain", "0s")
    for name, read in READERS.items():
        # The pyarrow engine refuses any table that declares deletion vectors.
        if not (deletion_vectors and name == "pyarrow"):
            assert as_rows(read(table)) == sample.history(), name


@pytest.mark.parametrize("deletion_vectors", [False, True])
def test_readers_that_skip_files_lose_no_row(lakesnap: Lakesnap, disk: Folder, deletion_vectors: bool) -> None:
    sample = Sample(strategy="timestamp")
    table = lakesnap.define(disk, sample.publish(disk / "raw"), deletion_vectors=deletion_vectors, **sample.config)
    lakesnap.run("snapshot")

    whole, delta = polars_scan(table).collect().to_arrow(compat_level=pl.CompatLevel.oldest()), open_table(table)
    assert as_rows(whole) == sample.history()
    for column in ("id", "email", "dbt_valid_from", "dbt_valid_to"):
        for edge in pc.min_max(whole[column]).as_py().values():
            expected = as_rows(whole.filter(pc.field(column) == edge))
            query = QueryBuilder().register("snap", delta).execute(f"select * from snap where {column} = '{edge}'")
            assert as_rows(pa.table(query.read_all())) == expected
            assert as_rows(polars_scan(table).filter(pl.col(column) == edge).collect().to_arrow()) == expected
            if not deletion_vectors:
                assert as_rows(delta.to_pyarrow_table(engine="pyarrow", filters=[(column, "=", edge)])) == expected
    still_open = polars_scan(table).filter(pl.col("dbt_valid_to").is_null()).collect()
    assert len(still_open) == whole["dbt_valid_to"].null_count


def test_every_reader_takes_row_groups_whose_end_times_lie_apart(lakesnap: Lakesnap, disk: Folder) -> None:
    table = lakesnap.define(disk, "extract.parquet", unique_key="id", strategy="check", check_cols="all")
    for day in range(2):
        extract = duckdb.sql(f"select n as id, 'v' || (n % 100 = 0)::int * {day} as note from range(200000) t(n)")
        pq.write_table(extract.to_arrow_table(), lakesnap.folder / "extract.parquet", row_group_size=20_000)
        lakesnap.run("snapshot", "--as-of", moment(day).isoformat())

    files = open_table(table).file_uris()
    groups = [pq.read_metadata(file) for file in files]
    assert any(
        footer.row_group(0).column(5).data_page_offset > footer.row_group(1).column(0).data_page_offset
        for footer in groups
        if footer.num_row_groups > 1
    )
    readers = READERS | {"duckdb": lambda _: duckdb.read_parquet(files).to_arrow_table()}
    for name, read in readers.items():
        versions = duckdb.from_arrow(read(table))
        kinds = versions.aggregate("note, id % 100 = 0, dbt_valid_to is null, count(distinct id), count(*)").fetchall()
        assert sorted(kinds) == [
            ("v0", False, True, 198_000, 198_000),
            ("v0", True, False, 2000, 2000),
            ("v1", True, True, 2000, 2000),
        ], name


def awkward_values(note: str) -> Any:
    """The ends of each type's range, with the key past the 32 columns that Delta keeps statistics for by default."""
    first, last = dt.datetime(1, 1, 2, tzinfo=dt.UTC), dt.datetime(9999, 12, 31, 23, 59, 59, 999999, tzinfo=dt.UTC)
    return pa.table(
        {
            "tiny": pa.array([-128, 127, None], pa.int8()),
            "big": [-(2**63), 2**63 - 1, None],
            "unsigned": pa.array([0, 2**32 - 1, None], pa.uint32()),
            "single": pa.array([0.1, 3.3, None], pa.float32()),
            "double": [float("nan"), -1.5, float("inf")],
            "exact": pa.array([Decimal("-0.000000001"), Decimal("12345678901234567890123456789.123456789"), None]),
            "cents": pa.array([Decimal("0.10"), Decimal("-7.05"), None], pa.decimal128(5, 2)),
            "flag": [True, False, None],
            "text": ["", "\U0010ffff" * 100 + "z", 'a "quoted"\nline'],
            "long": ["é" * 200 + "a", "é" * 200 + "b", None],
            "bytes": [b"\xff\x00", b"", None],
            "day": [first.date(), last.date(), None],
            "instant": [first, last, None],
            "list": [[1, None], [], None],
            "struct": [{"a": 1, "b": "x"}, {"a": None, "b": None}, None],
            "map": pa.array([[("k", 1)], [], None], pa.map_(pa.string(), pa.int64())),
            **{f"filler_{number}": [number, None, -number] for number in range(20)},
            "id": [1, 2, 3],
            "note": [note, "same", "same"],
        }
    )


WRITERS: dict[str, Callable[[Any, Path], object]] = {
    "pyarrow-v1-pages": lambda data, path: path.write_bytes(parquet(data, data_page_version="1.0")),
    "pyarrow-v2-pages": lambda data, path: path.write_bytes(parquet(data, data_page_version="2.0", compression="zstd")),
    "pyarrow-brotli": lambda data, path: path.write_bytes(parquet(data, compression="brotli", write_page_index=True)),
    "duckdb": lambda data, path: duckdb.from_arrow(data).write_parquet(str(path)),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_every_type_survives(lakesnap: Lakesnap, disk: Folder, writer: str) -> None:
    table = lakesnap.define(disk, "extract.parquet", unique_key="id", strategy="check", check_cols="all")
    for day, note in enumerate(["before", "after"]):
        WRITERS[writer](awkward_values(note), lakesnap.folder / "extract.parquet")
        lakesnap.run("snapshot", "--as-of", moment(day).isoformat())

    expected = Counter(as_rows(awkward_values("before")) | as_rows(awkward_values("after")))
    for name, read in READERS.items():
        assert as_rows(read(table).drop_columns(META)) == expected, name
    assert_truthful_statistics(table)
