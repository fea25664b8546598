"""Reads Delta tables with readers that share no code with lakesnap's own."""

import datetime as dt
import json
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
from deltalake import DeltaTable, QueryBuilder
from deltalake.exceptions import TableNotFoundError

from scripts.support.folders import Folder

Row = tuple[tuple[str, object], ...]
Rows = Counter[Row]


def open_table(table: Folder, version: int | None = None) -> DeltaTable:
    return DeltaTable(table.url, version=version, storage_options=table.options or None)


def scan(table: Folder, columns: str = "*", version: int | None = None) -> Any:
    """A stream of record batches from deltalake's DataFusion engine, which honours deletion vectors."""
    query = QueryBuilder().register("snap", open_table(table, version))
    return pa.RecordBatchReader.from_stream(query.execute(f"select {columns} from snap"))


def rows(table: Folder, version: int | None = None) -> Rows:
    """Every row of a table, and none where there is no table."""
    try:
        return as_rows(scan(table, version=version).read_all())
    except TableNotFoundError:
        return Counter()


def as_rows(table: Any) -> Rows:
    """An Arrow table in a form that is equal whatever the order of its rows and columns, and its exact types."""
    return Counter(map(as_row, table.to_pylist()))


def as_row(values: Mapping[str, object]) -> Row:
    return tuple((name, _plain(values[name])) for name in sorted(values))


def _plain(value: object) -> object:
    if isinstance(value, dt.datetime) and value.tzinfo:
        return value.astimezone(dt.UTC).replace(tzinfo=None)
    if isinstance(value, dict):
        return as_row(value)
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    return "NaN" if value != value else value


def actions(table: Folder, kind: str) -> list[Any]:
    """Every action of one kind in the table's JSON commits, oldest first."""
    log = table / "_delta_log"
    commits = sorted(name for name in log.files() if re.fullmatch(r"\d{20}\.json", name))
    lines = (json.loads(line) for name in commits for line in log.read(name).splitlines())
    return [line[kind] for line in lines if kind in line]
