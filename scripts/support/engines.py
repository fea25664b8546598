"""Spark, Trino and DuckDB as readers of Delta tables on disk, behind one interface."""

import datetime as dt
import multiprocessing
import os
import subprocess
import tempfile
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
import trino.dbapi
import trino.exceptions
import trino.types
from delta import configure_spark_with_delta_pip
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from scripts.support import spark
from scripts.support.folders import Folder
from scripts.support.installs import QUICK_JVM, installed
from scripts.support.projects import HANG_SECONDS, write_files
from scripts.support.samples import Record
from scripts.support.servers import free_port, serving
from scripts.support.tables import Rows, as_row


class Refused(Exception):
    """The engine's own message for a statement that failed."""


class Engine(ABC):
    dialect: str
    default_schema = "default"

    @abstractmethod
    def query(self, sql: str) -> list[Record]: ...

    @abstractmethod
    def name_of(self, table: Folder) -> str:
        """What stands for the table in a `from` clause."""

    def execute(self, sql: str) -> None:
        self.query(sql)

    def rows(self, sql: str) -> Rows:
        return Counter(map(as_row, self.query(sql)))

    def view_of(self, rows: Rows) -> Rows:
        """What this engine should give for these rows."""
        return rows


def _start_spark(scratch: str) -> None:
    settings = {
        "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension",
        "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
        "spark.driver.memory": "2g",
        "spark.driver.extraJavaOptions": " ".join([*QUICK_JVM, "-XX:ReservedCodeCacheSize=256m"]),
        "spark.log.level": "OFF",
        # The defaults of 200, 50 and 10,000 are meant for a cluster.
        "spark.sql.shuffle.partitions": "1",
        "spark.databricks.delta.snapshotPartitions": "1",
        "spark.sql.sources.parallelPartitionDiscovery.parallelism": "1",
    }
    os.chdir(scratch)
    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    configure_spark_with_delta_pip(spark.builder(scratch, settings)).getOrCreate()


def _run_in_spark(sql: str, gives_rows: bool) -> Any:
    try:
        frame = SparkSession.active().sql(sql)
        return frame.toArrow().to_pylist() if gives_rows else None
    except Exception as error:
        # Spark's exceptions hold Java objects, which cannot leave this process.
        raise Refused(error.getMessage() if isinstance(error, PySparkException) else str(error)) from None


class Spark(Engine):
    dialect = "spark"

    def __init__(self, process: ProcessPoolExecutor) -> None:
        self.process = process

    def query(self, sql: str) -> list[Record]:
        return list(self.process.submit(_run_in_spark, sql, True).result(HANG_SECONDS))

    def execute(self, sql: str) -> None:
        self.process.submit(_run_in_spark, sql, False).result(HANG_SECONDS)

    def name_of(self, table: Folder) -> str:
        return f"delta.`{table.url}`"

    @contextmanager
    def using(self, settings: Mapping[str, object]) -> Iterator[None]:
        for name, value in settings.items():
            self.execute(f"set {name} = {value}")
        try:
            yield
        finally:
            for name in settings:
                self.execute(f"reset {name}")


@contextmanager
def delta_spark() -> Iterator[Spark]:
    """Runs in a child, since a Python process keeps its first JVM, which may have no Delta."""
    with (
        tempfile.TemporaryDirectory(prefix="lakesnap-spark-") as scratch,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):
        process.submit(_start_spark, scratch).result()
        yield Spark(process)


def _from_trino(value: Any) -> Any:
    if isinstance(value, trino.types.NamedRowTuple):
        return {name: _from_trino(getattr(value, name)) for name in value.__annotations__["names"]}
    if isinstance(value, dict):
        return {key: _from_trino(item) for key, item in value.items()}
    return list(map(_from_trino, value)) if isinstance(value, list) else value


class Trino(Engine):
    dialect = "trino"

    def __init__(self, port: int) -> None:
        self.port = port

    def query(self, sql: str) -> list[Record]:
        connect: Any = trino.dbapi.connect
        with connect("127.0.0.1", self.port, user="lakesnap", catalog="delta", timezone="UTC") as connection:
            try:
                cursor = connection.cursor().execute(sql)
                found = cursor.fetchall()
            except trino.exceptions.TrinoQueryError as error:
                raise Refused(error.message) from error
            names = [column.name for column in cursor.description or []]
            return [dict(zip(names, map(_from_trino, row), strict=True)) for row in found]

    def name_of(self, table: Folder) -> str:
        name = f"t{uuid.uuid4().hex}"
        self.execute(f"call system.register_table('by_path', '{name}', 'file://{table.url}')")
        return f"by_path.{name}"

    def view_of(self, rows: Rows) -> Rows:
        """Trino rounds Delta's `timestamp` to the millisecond."""

        def rounded(value: object) -> object:
            if isinstance(value, dt.datetime):
                return value.replace(microsecond=0) + dt.timedelta(milliseconds=(value.microsecond + 500) // 1000)
            return value

        return Counter(tuple((name, rounded(value)) for name, value in row) for row in rows.elements())


@contextmanager
def trino_server() -> Iterator[Trino]:
    home, engine = installed("engines/opt/trino-server"), Trino(free_port())
    with tempfile.TemporaryDirectory(prefix="lakesnap-trino-") as scratch:
        server: dict[str, object] = {
            "node.environment": "test",
            "node.bind-ip": "127.0.0.1",
            "node.internal-address": "127.0.0.1",
            "http-server.http.port": engine.port,
            "http-server.log.enabled": "false",
            "discovery.uri": f"http://127.0.0.1:{engine.port}",
            "web-ui.enabled": "false",
            "plugin.dir": f"{scratch}/plugin",
            "catalog.config-dir": f"{scratch}/catalog",
        }
        catalog: dict[str, object] = {
            "connector.name": "delta_lake",
            "hive.metastore": "file",
            "hive.metastore.catalog.dir": f"file://{scratch}/metastore",
            "delta.register-table-procedure.enabled": "true",
        }
        for name, settings in {"config.properties": server, "catalog/delta.properties": catalog}.items():
            write_files(Path(scratch), {name: "".join(f"{key}={value}\n" for key, value in settings.items())})
        # Loading every plugin would take most of a minute.
        Path(scratch, "plugin").mkdir()
        Path(scratch, "plugin/delta-lake").symlink_to(home / "plugin/delta-lake")

        def probe() -> None:
            try:
                engine.execute("create schema if not exists by_path")
                # It answers some seconds before it has a node that can scan a table.
                engine.execute("create table if not exists by_path.probe as select 1 as one")
                engine.execute("select * from by_path.probe")
            except (Refused, trino.exceptions.Error, trino.exceptions.HttpError) as error:
                raise ConnectionError(error) from error

        flags = ["-Xmx2g", "-XX:TieredStopAtLevel=1", "-XX:ReservedCodeCacheSize=256m", "-Djdk.attach.allowAttachSelf"]
        program = [f"-Dconfig={scratch}/config.properties", "-cp", f"{home}/lib/*", "io.trino.server.TrinoServer"]
        with serving([str(installed("engines/bin/java")), *flags, *program], probe):
            yield engine


class DuckDb(Engine):
    """The command, since no build of the extension suits the `duckdb` package that the other checks use."""

    dialect = "duckdb"
    default_schema = "main"

    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch

    def execute(self, sql: str) -> None:
        settings = f"""set extension_directory = '{self.scratch}';
            set autoinstall_known_extensions = false; set autoload_known_extensions = true"""
        command = [str(installed("engines/bin/duckdb")), "-init", os.devnull, "-bail", "-cmd", settings, "lake.duckdb"]
        done = subprocess.run(
            command, input=f"{sql};", cwd=self.scratch, capture_output=True, text=True, timeout=HANG_SECONDS
        )
        if done.returncode:
            raise Refused(done.stderr)

    def query(self, sql: str) -> list[Record]:
        self.execute(f"copy ({sql}) to 'result.parquet'")
        return list(pq.read_table(self.scratch / "result.parquet").to_pylist())

    def name_of(self, table: Folder) -> str:
        return f"delta_scan('{table.url}')"


@contextmanager
def duckdb_with_delta() -> Iterator[DuckDb]:
    with tempfile.TemporaryDirectory(prefix="lakesnap-duckdb-") as scratch:
        engine = DuckDb(Path(scratch))
        # DuckDB takes the file only if its makers have signed it.
        engine.execute(f"install '{installed('engines/extensions/**/delta.duckdb_extension')}'")
        yield engine


ENGINES = {"duckdb": duckdb_with_delta, "spark": delta_spark, "trino": trino_server}

if __name__ == "__main__":
    # The first session fetches Delta's jars from Maven Central.
    with delta_spark():
        pass
