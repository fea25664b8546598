"""Reads Delta tables with readers that share no code with lakesnap's own."""

from __future__ import annotations

from typing import Any

import pyarrow as pa
from deltalake import DeltaTable, QueryBuilder

from scripts.support.folders import Folder


def open_table(table: Folder, version: int | None = None) -> DeltaTable:
    return DeltaTable(table.url, version=version, storage_options=table.options or None)


def scan(table: Folder, columns: str = "*", version: int | None = None) -> Any:
    """A stream of record batches from deltalake's DataFusion engine, which honours deletion vectors."""
    query = QueryBuilder().register("snap", open_table(table, version))
    return pa.RecordBatchReader.from_stream(query.execute(f"select {columns} from snap"))
