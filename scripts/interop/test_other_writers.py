"""Delta tables that another engine wrote or maintained, as targets and as sources."""

import base64
import json
import struct
from collections import Counter
from collections.abc import Callable
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake

from scripts.support.folders import Folder
from scripts.support.projects import SNAPSHOT, Lakesnap
from scripts.support.samples import SHORT_LIVED_KEY, Sample, moment
from scripts.support.tables import actions, as_row, as_rows, open_table, rows


def checkpoint_and_forget(table: DeltaTable) -> None:
    table.alter.set_table_properties({"delta.logRetentionDuration": "interval 0 seconds"})
    table.create_checkpoint()
    table.cleanup_metadata()


def compact_and_vacuum(table: DeltaTable) -> None:
    table.optimize.compact()
    table.vacuum(retention_hours=0, enforce_retention_duration=False, dry_run=False, full=True)


UPKEEP: dict[str, Callable[[DeltaTable], object]] = {
    "compact": lambda table: table.optimize.compact(),
    "z-order": lambda table: table.optimize.z_order(["balance"]),
    "checkpoint": checkpoint_and_forget,
    "vacuum": compact_and_vacuum,
    "restore": lambda table: table.restore(1),
}


@pytest.mark.parametrize("deletion_vectors", [False, True])
@pytest.mark.parametrize("upkeep", UPKEEP)
def test_history_goes_on_after_delta_rs_upkeep(
    lakesnap: Lakesnap, disk: Folder, upkeep: str, deletion_vectors: bool
) -> None:
    sample = Sample(days=7)
    table = lakesnap.define(disk, sample.publish(disk / "raw"), deletion_vectors=deletion_vectors, **sample.config)
    lakesnap.run("snapshot", "--as-of", moment(3).isoformat())
    UPKEEP[upkeep](open_table(table))
    assert rows(table) == sample.history(2 if upkeep == "restore" else 4)

    lakesnap.run("verify", SNAPSHOT)
    lakesnap.run("snapshot")
    assert rows(table) == sample.history()
    lakesnap.run("verify", SNAPSHOT)


@pytest.mark.parametrize("deletion_vectors", [False, True])
def test_a_copy_follows_the_change_feed_that_delta_rs_turned_on(
    lakesnap: Lakesnap, disk: Folder, deletion_vectors: bool
) -> None:
    sample = Sample(days=7)
    table = lakesnap.define(disk, sample.publish(disk / "raw"), deletion_vectors=deletion_vectors, **sample.config)
    lakesnap.run("snapshot", "--as-of", moment(1).isoformat())
    open_table(table).alter.set_table_properties({"delta.enableChangeDataFeed": "true"})
    copy = {dict(row)["dbt_scd_id"]: row for row in rows(table)}
    for command in [
        ["snapshot", "--as-of", moment(2).isoformat()],
        ["backfill", "--to", moment(5).isoformat()],
        ["rollback", SNAPSHOT, "--to", moment(3).isoformat()],
        ["replay", "--from", moment(2).isoformat()],
        ["erase", SNAPSHOT, str(SHORT_LIVED_KEY)],
    ]:
        first = open_table(table).version() + 1
        lakesnap.run(*command)
        feed = pa.table(open_table(table).load_cdf(starting_version=first).read_all())
        changes = feed.drop_columns(["_commit_version", "_commit_timestamp"]).to_pylist()
        before = set(copy.values())
        for change in sorted(changes, key=lambda change: change["_change_type"] in ("insert", "update_postimage")):
            if change.pop("_change_type") in ("insert", "update_postimage"):
                copy[change["dbt_scd_id"]] = as_row(change)
            else:
                del copy[change["dbt_scd_id"]]
        assert Counter(copy.values()) == rows(table), command
        assert len(changes) == len(before ^ set(copy.values())) > 0, command


def test_a_table_with_a_constraint_is_refused(lakesnap: Lakesnap, disk: Folder) -> None:
    sample = Sample()
    table = lakesnap.define(disk, sample.publish(disk / "raw"), **sample.config)
    lakesnap.run("snapshot", "--as-of", moment(1).isoformat())
    open_table(table).alter.add_constraint({"small_id": "id < 1000"})

    assert "constraint" in lakesnap.run("snapshot", exits=(1,)).stderr.lower()
    assert rows(table) == sample.history(2)


SOURCES: dict[str, dict[str, Any]] = {
    "plain": {},
    "partitioned": {"partition_by": ["id"]},
    "column-mapping": {"configuration": {"delta.columnMapping.mode": "name"}},
}


@pytest.mark.parametrize("kind", SOURCES)
def test_a_delta_table_is_a_source(lakesnap: Lakesnap, store: Folder, kind: str) -> None:
    sample, source = Sample(days=3, keys=15), store / "source"
    table = lakesnap.define(store, source.url, **sample.config)
    for day, content in enumerate(sample.files()):
        data = pq.read_table(pa.BufferReader(content))
        write_deltalake(source.url, data, mode="overwrite", storage_options=source.options or None, **SOURCES[kind])
        lakesnap.run("snapshot", "--as-of", moment(day).isoformat())
    assert rows(table) == sample.history()


def inline_deletion_vector(positions: list[int]) -> dict[str, object]:
    """The protocol's encoding of a few row numbers below 65,536. delta-rs reads these but does not write them."""
    count = len(positions)
    roaring = struct.pack(f"<IIHHI{count}H", 12346, 1, 0, count - 1, 16, *positions)
    bitmap = struct.pack("<IQI", 1681511377, 1, 0) + roaring
    digits, lower, upper = "0123456789", "abcdefghijklmnopqrstuvwxyz", "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
    to_z85 = str.maketrans(
        digits + upper + lower + "!#$%&()*+-;<=>?@^_`{|}~", digits + lower + upper + ".-:+=^!/*?&<>()[]{}@%$#"
    )
    text = base64.b85encode(bitmap, pad=True).decode().translate(to_z85)
    return {"storageType": "i", "pathOrInlineDv": text, "sizeInBytes": len(bitmap), "cardinality": count}


@pytest.mark.parametrize("mapping", [{}, {"delta.columnMapping.mode": "name"}])
def test_a_source_s_deletion_vectors_are_honoured(lakesnap: Lakesnap, disk: Folder, mapping: dict[str, str]) -> None:
    source = disk / "source"
    data = pa.table({"id": range(50), "name": [f"name {key}" for key in range(50)]})
    write_deltalake(source.url, data, configuration={"delta.enableDeletionVectors": "true", **mapping})
    table = lakesnap.define(disk, source.url, **Sample().config)
    lakesnap.run("snapshot", "--as-of", moment(0).isoformat())

    (add,) = actions(source, "add")
    commit = [
        {"remove": {"path": add["path"], "dataChange": True, "deletionTimestamp": add["modificationTime"]}},
        {"add": add | {"deletionVector": inline_deletion_vector([0, 7, 49])}},
    ]
    source.write(f"_delta_log/{1:020}.json", "\n".join(map(json.dumps, commit)).encode())
    assert rows(source) == as_rows(data.take([key for key in range(50) if key not in (0, 7, 49)]))
    lakesnap.run("snapshot", "--as-of", moment(1).isoformat())

    ends = [(row["id"], row["name"], row["dbt_valid_to"]) for row in map(dict, rows(table).elements())]
    assert sorted(ends) == [(key, f"name {key}", moment(1) if key in (0, 7, 49) else None) for key in range(50)]
