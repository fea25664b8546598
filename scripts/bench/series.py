"""Long series of `customers` extracts, made cheaply by editing one table in memory.

Each day 2% of the rows change, and 0.3% give way to new ones, so the extract's size stays the same.
"""

import datetime as dt
from collections.abc import Iterator
from itertools import count
from pathlib import Path

import duckdb
import polars as pl

from scripts.bench.workload import Workload, as_of, select_list

CHANGED_PER_MILLE, REPLACED_PER_MILLE = 20, 3


def days(workload: Workload) -> Iterator[tuple[pl.DataFrame, int]]:
    """Each day's rows, and how many versions their history holds by then."""
    rows = pl.read_parquet(workload.extract(0) / "part-0.parquet", hive_partitioning=False).rechunk()
    versions = next_id = len(rows)
    for day in count(1):
        yield rows, versions
        draw = pl.col("id").hash(workload.seed * 10_000 + day) % 1000
        changes = draw >= 1000 - CHANGED_PER_MILLE
        kept = rows.filter(draw >= REPLACED_PER_MILLE).with_columns(
            balance=pl.when(changes).then(pl.col("balance") + 1).otherwise("balance").cast(rows.schema["balance"]),
            updated_at=pl.when(changes).then(as_of(day) - dt.timedelta(seconds=1) * draw).otherwise("updated_at"),
        )
        born = len(rows) - len(kept)
        numbers = f"select n, {day} as changed from range({next_id}, {next_id + born}) t(n)"
        newcomers = pl.DataFrame(duckdb.sql(f"select {select_list('customers')} from ({numbers})"))
        versions += kept.select(changes.sum()).item() + born
        next_id += born
        rows = pl.concat([kept, newcomers], rechunk=True)


def save(rows: pl.DataFrame, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    rows.write_parquet(folder / "part-0.parquet", compression="snappy", row_group_size=122_880)
