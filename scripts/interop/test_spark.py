"""What only Spark does with our tables: small splits, the change data feed, and Delta's own upkeep."""

import datetime as dt
from collections import Counter
from collections.abc import Iterator

import pytest

from scripts.support.engines import Spark, delta_spark
from scripts.support.folders import Folder
from scripts.support.kinds import ANCIENT, NESTED, NOT_A_NUMBER, SCALARS, from_values, spliced, spliced_summary
from scripts.support.projects import SNAPSHOT, Lakesnap
from scripts.support.samples import SHORT_LIVED_KEY, Sample, moment
from scripts.support.tables import Rows, actions, as_row, open_table, rows

SAMPLE = Sample(days=13)
"""Long enough that lakesnap writes a checkpoint after Spark's upkeep."""


@pytest.fixture(scope="module")
def spark() -> Iterator[Spark]:
    with delta_spark() as spark:
        yield spark


def begin(lakesnap: Lakesnap, disk: Folder, **config: object) -> Folder:
    """The history of the first four days."""
    table = lakesnap.define(disk, SAMPLE.publish(disk / "raw"), **SAMPLE.config, **config)
    lakesnap.run("snapshot", "--as-of", moment(3).isoformat())
    return table


def assert_history_goes_on(spark: Spark, lakesnap: Lakesnap, table: Folder) -> None:
    lakesnap.run("snapshot")
    lakesnap.run("verify", SNAPSHOT)
    assert spark.rows(f"select * from {spark.name_of(table)}") == SAMPLE.history()


def assert_spark_goes_on_after_an_erasure(spark: Spark, lakesnap: Lakesnap, table: Folder) -> None:
    """An erasure rewrites the log, of which Spark holds a copy and has written checksums."""
    lakesnap.run("erase", SNAPSHOT, SHORT_LIVED_KEY)
    spark.execute(f"optimize {spark.name_of(table)}")
    lakesnap.run("verify", SNAPSHOT)
    kept = Counter(row for row in SAMPLE.history().elements() if dict(row)["id"] != SHORT_LIVED_KEY)
    assert spark.rows(f"select * from {spark.name_of(table)}") == kept
    assert not [name for name in table.files() if f"user{SHORT_LIVED_KEY}@".encode() in table.read(name)]


def descriptions(spark: Spark, name: str) -> tuple[str, dict[str, str]]:
    comments = {row["col_name"]: row["comment"] for row in spark.query(f"describe {name}") if row["comment"]}
    return spark.query(f"describe detail {name}")[0]["description"], comments


def test_small_splits_take_each_spliced_row_group_once(spark: Spark, lakesnap: Lakesnap, disk: Folder) -> None:
    query, expected = spliced_summary(spark.name_of(spliced(lakesnap, disk)))
    for is_vectorized in ("true", "false"):
        splits = {"spark.sql.files.maxPartitionBytes": "300k"}
        with spark.using(splits | {"spark.sql.parquet.enableVectorizedReader": is_vectorized}):
            assert spark.rows(query) == expected


@pytest.mark.parametrize("deletion_vectors", [False, True])
def test_a_copy_follows_the_change_feed_in_spark(
    spark: Spark, lakesnap: Lakesnap, disk: Folder, deletion_vectors: bool
) -> None:
    feed = {"delta.enableChangeDataFeed": "true"}
    table = begin(lakesnap, disk, deletion_vectors=deletion_vectors, table_properties=feed)

    lakesnap.run("rollback", SNAPSHOT, "--to", moment(2).isoformat())
    lakesnap.run("backfill", "--to", moment(5).isoformat())
    copy: Rows = Counter()
    for change in spark.query(f"select * from table_changes('{spark.name_of(table)}', 0)"):
        del change["_commit_version"], change["_commit_timestamp"]
        sign = 1 if change.pop("_change_type") in ("insert", "update_postimage") else -1
        copy[as_row(change)] += sign
    assert copy == SAMPLE.history(6)

    erasure = open_table(table).version() + 1
    lakesnap.run("erase", SNAPSHOT, SHORT_LIVED_KEY)
    changes = spark.query(f"select * from table_changes('{spark.name_of(table)}', {erasure})")
    erased = [row["dbt_scd_id"] for row in map(dict, copy.elements()) if row["id"] == SHORT_LIVED_KEY]
    assert sorted(change["dbt_scd_id"] for change in changes) == sorted(erased)
    assert {(change["_change_type"], change["email"]) for change in changes} == {("delete", None)}


UPKEEP = {
    "optimize": ["optimize {}"],
    "z-order": ["optimize {} zorder by (balance)"],
    "vacuum": ["optimize {}", "vacuum {} retain 0 hours"],
    "restore": ["restore table {} to version as of 1"],
}


@pytest.mark.parametrize("deletion_vectors", [False, True])
@pytest.mark.parametrize("upkeep", UPKEEP)
def test_history_goes_on_after_spark_s_upkeep(
    spark: Spark, lakesnap: Lakesnap, disk: Folder, upkeep: str, deletion_vectors: bool
) -> None:
    table = begin(lakesnap, disk, deletion_vectors=deletion_vectors)
    before = table.files()
    with spark.using({"spark.databricks.delta.retentionDurationCheck.enabled": "false"}):
        for statement in UPKEEP[upkeep]:
            spark.execute(statement.format(spark.name_of(table)))
    assert table.files().keys() - before.keys()
    assert bool(before.keys() - table.files().keys()) == (upkeep == "vacuum")
    assert rows(table) == SAMPLE.history(2 if upkeep == "restore" else 4)
    assert_history_goes_on(spark, lakesnap, table)


def test_values_that_spark_has_rewritten_open_no_versions(spark: Spark, lakesnap: Lakesnap, disk: Folder) -> None:
    table, history = from_values(lakesnap, disk, SCALARS | NESTED | ANCIENT | NOT_A_NUMBER)
    spark.execute(f"optimize {spark.name_of(table)} zorder by (id)")
    # The first extract comes again, so that lakesnap closes a version in Spark's file.
    disk.write(f"raw/{moment(2):%Y-%m-%d}.parquet", disk.read(f"raw/{moment(0):%Y-%m-%d}.parquet"))
    lakesnap.run("snapshot")
    lakesnap.run("verify", SNAPSHOT)
    stored = spark.rows(f"select * from {spark.name_of(table)}")
    assert [dict(row)["id"] for row in (history - stored).elements()] == [1]
    assert [dict(row)["id"] for row in (stored - history).elements()] == [1, 1]


def test_spark_shows_our_descriptions(spark: Spark, lakesnap: Lakesnap, disk: Folder) -> None:
    texts = {"description": "Who pays", "columns": [{"name": "email", "description": "Where bills go"}]}
    snapshot = {"name": SNAPSHOT, "relation": SAMPLE.publish(disk / "raw"), "config": SAMPLE.config, **texts}
    lakesnap.configure(disk, snapshots=[snapshot])
    lakesnap.run("snapshot")
    name = spark.name_of(disk / SNAPSHOT)
    assert descriptions(spark, name) == ("Who pays", {"email": "Where bills go"})
    assert len(spark.query(f"describe history {name}")) == SAMPLE.days


def test_spark_s_comments_and_properties_stay(spark: Spark, lakesnap: Lakesnap, disk: Folder) -> None:
    table = begin(lakesnap, disk)
    name = spark.name_of(table)
    properties = {"team": "billing", "delta.logRetentionDuration": "interval 60 days"}
    spark.execute(f"comment on table {name} is 'Who pays'")
    spark.execute(f"alter table {name} alter column email comment 'Where bills go'")
    for key, value in properties.items():
        spark.execute(f"alter table {name} set tblproperties ('{key}' = '{value}')")
    assert_history_goes_on(spark, lakesnap, table)

    (detail,) = spark.query(f"describe detail {name}")
    assert properties.items() <= dict(detail["properties"]).items()
    assert descriptions(spark, name) == ("Who pays", {"email": "Where bills go"})


def test_history_goes_on_with_in_commit_timestamps(spark: Spark, lakesnap: Lakesnap, disk: Folder) -> None:
    table = begin(lakesnap, disk)
    name = spark.name_of(table)
    spark.execute(f"alter table {name} set tblproperties ('delta.enableInCommitTimestamps' = 'true')")
    assert_history_goes_on(spark, lakesnap, table)

    times = [info["inCommitTimestamp"] for info in actions(table, "commitInfo")[4:]]
    assert times == sorted(set(times))
    # The first is of Spark's own commit.
    then = dt.datetime(1970, 1, 1) + dt.timedelta(milliseconds=times[2])
    assert spark.rows(f"select * from {name} timestamp as of '{then}'") == SAMPLE.history(6)
    assert_spark_goes_on_after_an_erasure(spark, lakesnap, table)


@pytest.mark.parametrize("were_used", [False, True])
def test_history_goes_on_after_spark_drops_deletion_vectors(
    spark: Spark, lakesnap: Lakesnap, disk: Folder, were_used: bool
) -> None:
    table = begin(lakesnap, disk, deletion_vectors=were_used)
    name = spark.name_of(table)
    spark.execute(f"alter table {name} set tblproperties ('delta.enableDeletionVectors' = 'true')")
    spark.execute(f"alter table {name} drop feature deletionVectors")
    assert "checkpointProtection" in actions(table, "protocol")[-1]["writerFeatures"]

    lakesnap.define(disk, SAMPLE.publish(disk / "raw"), **SAMPLE.config)
    assert_history_goes_on(spark, lakesnap, table)
    lakesnap.run("vacuum", SNAPSHOT, "--retain", "0s")
    assert_spark_goes_on_after_an_erasure(spark, lakesnap, table)
    features = actions(table, "protocol")[-1]["writerFeatures"]
    assert "checkpointProtection" in features
    assert "deletionVectors" not in features


def test_history_goes_on_with_features_that_ask_nothing_of_us(spark: Spark, lakesnap: Lakesnap, disk: Folder) -> None:
    table = begin(lakesnap, disk)
    name = spark.name_of(table)
    spark.execute(f"""alter table {name} set tblproperties ('delta.checkpointPolicy' = 'v2',
        'delta.enableTypeWidening' = 'true', 'delta.feature.vacuumProtocolCheck' = 'supported')""")
    spark.execute(f"alter table {name} cluster by (id)")
    assert_history_goes_on(spark, lakesnap, table)
    assert spark.query(f"describe detail {name}")[0]["clusteringColumns"] == ["id"]


@pytest.mark.parametrize(
    ("feature", "setting"),
    [("rowTracking", "'delta.enableRowTracking' = 'true'"), ("columnMapping", "'delta.columnMapping.mode' = 'name'")],
)
def test_a_refusal_s_way_out_works(spark: Spark, lakesnap: Lakesnap, disk: Folder, feature: str, setting: str) -> None:
    table = begin(lakesnap, disk)
    name = spark.name_of(table)
    spark.execute(f"alter table {name} set tblproperties ({setting})")
    assert f"DROP FEATURE {feature}" in lakesnap.run("snapshot", exits=(1,)).stderr
    spark.execute(f"alter table {name} drop feature {feature}")
    assert_history_goes_on(spark, lakesnap, table)
