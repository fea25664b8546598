"""Spark and Delta's MERGE as a peer, in local mode on all cores.

The clock starts once the JVM is up and has made a small table in the same way, as on a cluster that is already running.
"""

import os
import tempfile
import time
from dataclasses import replace
from typing import Any

from delta import configure_spark_with_delta_pip

from scripts.bench.peers import Job
from scripts.support.folders import Folder
from scripts.support.spark import builder

HADOOP_AWS = "org.apache.hadoop:hadoop-aws:3.5.0"
"""Of the same release as the Hadoop in the pinned Spark."""
WARM_UP_ROWS = 20_000


def session(store: Folder, scratch: str) -> Any:
    settings = {
        "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension",
        "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
        "spark.driver.memory": "8g",
        "spark.sql.parquet.inferTimestampNTZ.enabled": "false",
        "spark.sql.parquet.outputTimestampType": "TIMESTAMP_MICROS",
        # The defaults of 200 and 50 are meant for a cluster.
        "spark.sql.shuffle.partitions": str(2 * (os.cpu_count() or 1)),
        "spark.databricks.delta.snapshotPartitions": "1",
    }
    if not store.is_local:
        settings |= {
            "spark.hadoop.fs.s3a.endpoint": store.server,
            "spark.hadoop.fs.s3a.endpoint.region": store.options["aws_region"],
            "spark.hadoop.fs.s3a.path.style.access": "true",
            "spark.hadoop.fs.s3a.aws.credentials.provider": "org.apache.hadoop.fs.s3a.SimpleAWSCredentialsProvider",
            "spark.hadoop.fs.s3a.access.key": store.options["aws_access_key_id"],
            "spark.hadoop.fs.s3a.secret.key": store.options["aws_secret_access_key"],
        }
    return configure_spark_with_delta_pip(builder(scratch, settings), extra_packages=[HADOOP_AWS]).getOrCreate()


def url_of(folder: Folder) -> str:
    return folder.url.replace("s3://", "s3a://")


def merge(spark: Any, job: Job, extract: Any) -> None:
    """Finds the changed keys from keys and change marks alone, and merges only those rows."""
    extract.createOrReplaceTempView("extract")
    scd_id = ", ".join(f"cast({value} as string)" for value in [*(f"s.{key}" for key in job.keys), job.valid_from])
    versions = f"""select s.*, md5(concat_ws('|', {scd_id})) as dbt_scd_id, {job.valid_from} as dbt_updated_at,
        {job.valid_from} as dbt_valid_from, cast(null as timestamp) as dbt_valid_to from extract s"""
    if job.is_first:
        spark.sql(versions).write.format("delta").save(url_of(job.target))
        return

    table = f"delta.`{url_of(job.target)}`"
    keys = ", ".join(job.keys)
    first = job.keys[0]
    if job.strategy == "timestamp":
        new_mark, old_mark, changed, ends = "updated_at", "dbt_valid_from", "t.mark < s.mark", "s.mark"
    else:
        new_mark = old_mark = f"xxhash64({', '.join(extract.columns)})"
        changed, ends = "t.mark != s.mark", "null"
    spark.sql(f"""
        select /*+ shuffle_hash(t) */ {", ".join(f"coalesce(s.{key}, t.{key}) as {key}" for key in job.keys)},
            s.{first} is not null as in_source, t.{first} is not null as in_target, coalesce({ends}, {job.now}) as ends
        from (select {keys}, {new_mark} as mark from extract) s
        full join (select {keys}, {old_mark} as mark from {table} where dbt_valid_to is null) t on {job.same_key}
        where s.{first} is null or t.{first} is null or {changed}""").localCheckpoint().createOrReplaceTempView(
        "changes"
    )
    opening = spark.sql(f"""select /*+ broadcast(t) */ *, false as closes from ({versions}) s
        left semi join (select * from changes where in_source) t on {job.same_key}""")
    closing = spark.sql(f"select {keys}, ends as dbt_valid_to, true as closes from changes where in_target")
    opening.unionByName(closing, allowMissingColumns=True).createOrReplaceTempView("staged")
    spark.sql(f"""
        merge into {table} t using staged s on {job.same_key} and s.closes and t.dbt_valid_to is null
        when matched then update set dbt_valid_to = s.dbt_valid_to
        when not matched then insert *""")


def timed_merge(job: Job) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        spark = session(job.target, scratch)
        for day in range(2):
            sample = spark.read.parquet(str(job.workload.extract(day))).limit(WARM_UP_ROWS)
            merge(spark, replace(job, target=Folder(f"{scratch}/warm-up"), is_first=day == 0), sample)
        # Listing loads the store's client.
        spark.read.format("binaryFile").load(url_of(job.source)).inputFiles()
        start = time.perf_counter()
        merge(spark, job, spark.read.parquet(url_of(job.source)))
        seconds = time.perf_counter() - start
        spark.stop()
        return seconds
