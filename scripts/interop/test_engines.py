"""Spark, Trino and DuckDB read every kind of table that we write."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

import pytest

from scripts.support.engines import ENGINES, Engine
from scripts.support.folders import Folder
from scripts.support.kinds import FAR_END, KINDS, META, Made, spliced, spliced_summary
from scripts.support.projects import Lakesnap
from scripts.support.samples import Sample
from scripts.support.tables import Rows, as_row

Tables = Callable[[str], Made]


@pytest.fixture(scope="module", params=ENGINES)
def engine(request: pytest.FixtureRequest) -> Iterator[Engine]:
    with ENGINES[request.param]() as engine:
        yield engine


@pytest.fixture(scope="module")
def tables(binary: Path, tmp_path_factory: pytest.TempPathFactory) -> Tables:
    @cache
    def make(kind: str) -> Made:
        folder = tmp_path_factory.mktemp(kind)
        return KINDS[kind](Lakesnap(binary, folder / "project"), Folder.on_disk(folder / "lake"))

    return make


@pytest.mark.parametrize("kind", KINDS)
def test_every_engine_reads_every_kind_of_table(engine: Engine, tables: Tables, kind: str) -> None:
    table, expected = tables(kind)
    assert engine.rows(f"select * from {engine.name_of(table)}") == engine.view_of(expected)


def test_every_engine_reads_spliced_files(engine: Engine, lakesnap: Lakesnap, disk: Folder) -> None:
    name = engine.name_of(spliced(lakesnap, disk))
    query, expected = spliced_summary(name)
    assert engine.rows(query) == expected
    assert engine.query(f"select note from {name} where id = 199900 and dbt_valid_to is not null") == [{"note": "v0"}]


@pytest.mark.parametrize("kind", ["invalidate", "checkpoint_vectors"])
def test_engines_that_skip_files_lose_no_row(engine: Engine, tables: Tables, kind: str) -> None:
    table, history = tables(kind)
    name = engine.name_of(table)
    for condition, holds in {
        "dbt_valid_to is not null": lambda row: row["dbt_valid_to"] is not None,
        "id >= 55 and dbt_valid_to is null": lambda row: row["id"] >= 55 and row["dbt_valid_to"] is None,
    }.items():
        expected = Counter(row for row in history.elements() if holds(dict(row)))
        assert expected
        assert engine.rows(f"select * from {name} where {condition}") == engine.view_of(expected)
    # An engine may answer this from the log alone.
    assert engine.query(f"select count(*) as n from {name}") == [{"n": history.total()}]


def test_a_filter_finds_the_first_day_of_the_calendar(engine: Engine, tables: Tables) -> None:
    name = engine.name_of(tables("ancient")[0])
    assert engine.query(f"select id from {name} where born = date '0001-01-01'") == [{"id": 1}] * 2


def test_statistics_hide_no_nan(engine: Engine, tables: Tables) -> None:
    name = engine.name_of(tables("nan")[0])
    # NaN is the greatest number in Spark and DuckDB, and in Trino neither greater nor less than any.
    condition = "is_nan({})" if engine.dialect == "trino" else "{} > 1e6"
    assert engine.query(f"select id from {name} where {condition.format('f')}") == [{"id": 1}] * 2
    assert engine.query(f"select id from {name} where {condition.format('g')}") == [{"id": 2}]


def run_ddl(engine: Engine, lakesnap: Lakesnap) -> None:
    *statements, rest = lakesnap.run("ddl", "--dialect", engine.dialect).stdout.split(";\n")
    assert rest == ""
    for statement in statements:
        engine.execute(statement)


def live(history: Rows) -> Rows:
    return Counter(
        as_row({name: value for name, value in row.items() if name not in [*META, "dbt_is_deleted"]})
        for row in map(dict, history.elements())
        if row["dbt_valid_to"] in (None, FAR_END) and row.get("dbt_is_deleted") != "True"
    )


def test_ddl_registers_each_table_with_a_view_of_its_live_rows(
    engine: Engine, lakesnap: Lakesnap, disk: Folder
) -> None:
    plain, marked = Sample(), Sample(hard_deletes="new_record")
    relation = plain.publish(disk / "raw")
    renamed = {"dbt_valid_to": "until", "dbt_is_deleted": "gone"}
    configs = {
        "loose": plain.config,
        "order": marked.config | {"schema": "shop", "deletion_vectors": True},
        "far": marked.config
        | {"schema": "shop", "dbt_valid_to_current": "9999-12-31", "snapshot_meta_column_names": renamed},
    }
    snapshots = [{"name": name, "relation": relation, "config": config} for name, config in configs.items()]
    lakesnap.configure(disk, snapshots=snapshots)
    lakesnap.run("snapshot", "--as-of", "2025-03-03")
    run_ddl(engine, lakesnap)
    # What is registered follows the table.
    lakesnap.run("snapshot")

    # `order` is a reserved word.
    order = "shop.`order`" if engine.dialect == "spark" else 'shop."order"'
    for name, expected in {
        f"{engine.default_schema}.loose": plain.history(),
        f"{engine.default_schema}.loose_current": live(plain.history()),
        order: marked.history(),
        "shop.order_current": live(marked.history()),
        "shop.far_current": live(marked.history()),
    }.items():
        assert engine.rows(f"select * from {name}") == engine.view_of(expected), name
