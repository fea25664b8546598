"""One small table of each kind that lakesnap writes, with the rows that it must hold."""

import datetime as dt
from collections import Counter
from collections.abc import Callable
from decimal import Decimal
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from scripts.support.folders import Folder
from scripts.support.projects import SNAPSHOT, Lakesnap
from scripts.support.samples import SHORT_LIVED_KEY, Sample, moment, parquet
from scripts.support.tables import Rows, actions, as_row, as_rows, open_table, rows, scan

Made = tuple[Folder, Rows]
SPLICED_KEYS = 200_000
FAR_END = dt.datetime(9999, 12, 31)
META = ["dbt_scd_id", "dbt_updated_at", "dbt_valid_from", "dbt_valid_to"]
CHECK_ALL = {"unique_key": "id", "strategy": "check", "check_cols": "all"}


def from_sample(lakesnap: Lakesnap, lake: Folder, sample: Sample, **config: object) -> Made:
    table = lakesnap.define(lake, sample.publish(lake / "raw"), **sample.config, **config)
    lakesnap.run("snapshot")
    assert any(add.get("deletionVector") for add in actions(table, "add")) == ("deletion_vectors" in config)
    assert ("_delta_log/_last_checkpoint" in table.files()) == (sample.days > 10)
    return table, sample.history()


def from_extracts(lakesnap: Lakesnap, lake: Folder, extracts: list[bytes], **types: str) -> Folder:
    for day, content in enumerate(extracts):
        lake.write(f"raw/{moment(day):%Y-%m-%d}.parquet", content)
    columns = [{"name": name, "data_type": data_type} for name, data_type in types.items()]
    snapshot = {"name": SNAPSHOT, "relation": f"{lake.url}/raw/{{as_of}}.parquet", "columns": columns}
    lakesnap.configure(lake, snapshots=[snapshot | {"config": CHECK_ALL}])
    lakesnap.run("snapshot")
    return lake / SNAPSHOT


def from_values(lakesnap: Lakesnap, lake: Folder, columns: dict[str, Any], **types: str) -> Made:
    """Three rows, of which the first changes, so that values are both adopted from an extract and written anew."""
    days = [pa.table({"id": [1, 2, 3], "note": [note, "same", "same"], **columns}) for note in ("before", "after")]
    table = from_extracts(lakesnap, lake, list(map(parquet, days)), **types)
    assert as_rows(scan(table).read_all().drop_columns(META)) == as_rows(days[0]) | as_rows(days[1])
    return table, rows(table)


def spliced(lakesnap: Lakesnap, lake: Folder) -> Folder:
    """Files of several row groups, whose end times lie apart from their other columns. Too large to compare by rows."""
    keys = range(SPLICED_KEYS)
    days = (pa.table({"id": keys, "note": [f"v{0 if key % 100 else day}" for key in keys]}) for day in range(2))
    table = from_extracts(lakesnap, lake, [parquet(data, row_group_size=20_000) for data in days])
    footers = map(pq.read_metadata, open_table(table).file_uris())
    assert any(
        footer.row_group(0).column(5).data_page_offset > footer.row_group(1).column(0).data_page_offset
        for footer in footers
        if footer.num_row_groups > 1
    )
    return table


def spliced_summary(name: str) -> tuple[str, Rows]:
    """A query of the spliced table that any lost, repeated or misaligned row would change, and its result."""
    query = f"""select note, dbt_valid_from, dbt_valid_to, count(*) as versions, count(distinct dbt_scd_id) as ids,
        cast(sum(id) as bigint) as total from {name} group by 1, 2, 3"""
    changed = range(0, SPLICED_KEYS, 100)
    groups = [
        ("v0", moment(0), None, set(range(SPLICED_KEYS)).difference(changed)),
        ("v0", moment(0), moment(1), set(changed)),
        ("v1", moment(1), None, set(changed)),
    ]
    return query, Counter(
        as_row(
            {"note": note, "dbt_valid_from": start, "dbt_valid_to": end}
            | {"versions": len(keys), "ids": len(keys), "total": sum(keys)}
        )
        for note, start, end, keys in groups
    )


def far_end(lakesnap: Lakesnap, lake: Folder) -> Made:
    table, history = from_sample(lakesnap, lake, Sample(), dbt_valid_to_current=f"{FAR_END:%Y-%m-%d}")
    versions = map(dict, history.elements())
    return table, Counter(as_row(row | {"dbt_valid_to": row["dbt_valid_to"] or FAR_END}) for row in versions)


def flagged(lakesnap: Lakesnap, lake: Folder) -> Made:
    table, history = from_sample(lakesnap, lake, Sample(), snapshot_meta_column_names={"dbt_is_current": "is_current"})
    versions = map(dict, history.elements())
    return table, Counter(as_row(row | {"is_current": row["dbt_valid_to"] is None}) for row in versions)


def overwritten(lakesnap: Lakesnap, lake: Folder) -> Made:
    """It has so many keys that the chunks of the other columns are copied, and not encoded again."""
    keys = range(20_000)
    for day in (1, 2, 3):
        columns = {"id": keys, "v": [day if key == 0 else 0 for key in keys], "seen": [day + key for key in keys]}
        lake.write(f"raw/2025-01-0{day}.parquet", parquet(pa.table(columns)))
    options = {"overwrite_cols": ["seen"], "snapshot_meta_column_names": {"dbt_is_current": "is_current"}}
    table = lakesnap.define(lake, f"{lake.url}/raw/{{as_of}}.parquet", **CHECK_ALL, **options)
    lakesnap.run("snapshot")
    stored = rows(table)
    current = {row["id"]: row["seen"] for row in map(dict, stored) if row["is_current"]}
    assert current == {key: 3 + key for key in keys}
    return table, stored


def erased(lakesnap: Lakesnap, lake: Folder, **config: object) -> Made:
    table, history = from_sample(lakesnap, lake, Sample(days=12), **config)
    lakesnap.run("erase", SNAPSHOT, SHORT_LIVED_KEY)
    return table, Counter(row for row in history.elements() if dict(row)["id"] != SHORT_LIVED_KEY)


def wall_clock(lakesnap: Lakesnap, lake: Folder) -> Made:
    times = [dt.datetime(2025, 3, 30, 2, 30, 0, 123000), dt.datetime(1969, 12, 31, 23, 59, 59), None]
    table, stored = from_values(lakesnap, lake, {"seen": times}, seen="timestamp_ntz")
    assert "timestampNtz" in (open_table(table).protocol().reader_features or [])
    return table, stored


SCALARS = {
    "tiny": pa.array([-128, 127, None], pa.int8()),
    "big": [-(2**63), 2**63 - 1, None],
    "single": pa.array([0.5, -3.25, None], pa.float32()),
    "wide": pa.array([Decimal("-0.000000001"), Decimal("12345678901234567890123456789.123456789"), None]),
    "cents": pa.array([Decimal("0.10"), Decimal("-7.05"), None], pa.decimal128(5, 2)),
    "flag": [True, False, None],
    "text": ["", "\U0010ffff" * 100 + "z", 'a "quoted"\nline'],
    "bytes": [b"\xff\x00", b"", None],
}
NESTED = {
    "tags": [[1, None], [], None],
    "address": [{"zip": 1, "lines": ["a", "b"]}, {"zip": None, "lines": None}, None],
    "counts": pa.array([[("a", 1), ("b", None)], [], None], pa.map_(pa.string(), pa.int64())),
    "items": [[{"sku": "x", "size": 2}, None], [], None],
}
ANCIENT = {
    "born": [dt.date(1, 1, 1), dt.date(1582, 10, 4), dt.date(9999, 12, 31)],
    "seen": [dt.datetime(year, 1, 1, tzinfo=dt.UTC) for year in (1, 1899, 9999)],
}
NOT_A_NUMBER = {"f": [float("nan"), 1.5, 2.5], "g": pa.array([1.5, float("nan"), 2.5], pa.float32())}

KINDS: dict[str, Callable[[Lakesnap, Folder], Made]] = {
    "ignore": partial(from_sample, sample=Sample(hard_deletes="ignore")),
    "invalidate": partial(from_sample, sample=Sample(strategy="timestamp")),
    "new_record": partial(from_sample, sample=Sample(hard_deletes="new_record")),
    "valid_to_current": far_end,
    "vectors": partial(from_sample, sample=Sample(keys=300), deletion_vectors=True),
    "feed": partial(from_sample, sample=Sample(), table_properties={"delta.enableChangeDataFeed": "true"}),
    "checkpoint": partial(from_sample, sample=Sample(days=13)),
    "checkpoint_vectors": partial(from_sample, sample=Sample(days=13, keys=300), deletion_vectors=True),
    "current_flag": flagged,
    "overwritten": overwritten,
    "erased": erased,
    "erased_vectors": partial(erased, deletion_vectors=True),
    "scalars": partial(from_values, columns=SCALARS),
    "nested": partial(from_values, columns=NESTED),
    "timestamp_ntz": wall_clock,
    "ancient": partial(from_values, columns=ANCIENT),
    "nan": partial(from_values, columns=NOT_A_NUMBER),
}
