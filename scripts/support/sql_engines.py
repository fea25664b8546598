"""Real SQL engines, each holding one Parquet file as the table `t`."""

import functools
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb
import pg8000.converters
import pg8000.native
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.errors import AnalysisException, PySparkException

from scripts.support import spark
from scripts.support.postgres import USER, postgres


class Rejected(Exception):
    """The SQL is not the engine's, whatever the data."""


class Failed(Exception):
    """The SQL fails on this data."""


Rows = Sequence[Sequence[Any]]
Run = Callable[[str], Rows]
Engine = Callable[[str], Rows | Rejected | Failed]


def remembering(run: Run) -> Engine:
    """Runs each query once, and one at a time."""
    lock = threading.Lock()

    @functools.cache
    def outcome(sql: str) -> Rows | Rejected | Failed:
        try:
            with lock:
                return run(sql)
        except (Rejected, Failed) as error:
            return error

    return outcome


@contextmanager
def in_duckdb(table: Path) -> Iterator[Run]:
    connection = duckdb.connect(config={"autoinstall_known_extensions": False})
    connection.execute("set TimeZone = 'UTC'")
    connection.read_parquet(str(table)).create("t")

    def run(sql: str) -> Rows:
        try:
            return connection.execute(sql).fetchall()
        except (duckdb.ParserException, duckdb.BinderException, duckdb.CatalogException) as error:
            raise Rejected(error) from error
        except duckdb.Error as error:
            raise Failed(error) from error

    with connection:
        yield run


POSTGRES_TYPES = {
    "int32": "int",
    "int64": "bigint",
    "float": "real",
    "double": "float8",
    "string": "text",
    "bool": "boolean",
    "date32[day]": "date",
    "timestamp[us]": "timestamp",
    "timestamp[us, tz=UTC]": "timestamptz",
    "list<element: int32>": "int[]",
}


def as_stored(value: Any, is_real: bool) -> Any:
    """The driver reads the few digits that a `real` prints as into a double."""
    return pa.scalar(value, pa.float32()).as_py() if is_real else value


@contextmanager
def in_postgres(table: Path) -> Iterator[Run]:
    """Structs are left out."""
    rows = pq.read_table(table)
    types = {field.name: str(field.type).replace("decimal128", "numeric") for field in rows.schema}
    types = {name: POSTGRES_TYPES.get(found, found) for name, found in types.items() if "struct" not in found}
    with postgres() as server:
        server.run("create database letters template template0 locale 'C.UTF-8'")
        connection = pg8000.native.Connection(USER, host="127.0.0.1", port=server.port, database="letters")
        connection.run("set timezone = 'UTC'")
        connection.run(f"create table t ({', '.join(f'{name} {found}' for name, found in types.items())})")
        for row in rows.select(list(types)).to_pylist():
            connection.run(f"insert into t values ({', '.join(f':{name}' for name in types)})", **row)

        def run(sql: str) -> Rows:
            try:
                found = connection.run(sql)
                is_real = [column["type_oid"] == pg8000.converters.REAL for column in connection.columns]
                return [list(map(as_stored, row, is_real, strict=True)) for row in found]
            except pg8000.native.DatabaseError as error:
                # Class 42 is that of syntax and names, and 0A that of missing features.
                raise (Rejected if error.args[0]["C"][:2] in ("42", "0A") else Failed)(error.args[0]["M"]) from error

        yield run


@contextmanager
def in_spark(table: Path) -> Iterator[Run]:
    settings = {"spark.sql.shuffle.partitions": "1", "spark.sql.codegen.wholeStage": "false"}
    session = spark.builder(str(table.parent / "spark"), settings).getOrCreate()
    session.sparkContext.setLogLevel("OFF")
    logging.getLogger("SQLQueryContextLogger").disabled = True
    session.read.parquet(str(table)).cache().createOrReplaceTempView("t")

    def run(sql: str) -> Rows:
        try:
            frame = session.sql(sql)
            columns = frame.toDF(*(f"c{number}" for number in range(len(frame.columns)))).toArrow().columns
            return list(zip(*(column.to_pylist() for column in columns), strict=True))
        except AnalysisException as error:
            raise Rejected(error) from error
        except PySparkException as error:
            raise Failed(error) from error

    try:
        yield run
    finally:
        session.stop()


ENGINES = {"duckdb": in_duckdb, "postgres": in_postgres, "spark": in_spark}
