"""One project through real dbt (dbt-duckdb) and lakesnap gives the same tables, verdicts and selections."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import duckdb
import pytest
from deltalake import write_deltalake

from scripts.support.folders import Folder
from scripts.support.projects import Dbt, Lakesnap, Tool
from scripts.support.samples import Sample, moment
from scripts.support.tables import as_rows, rows

PROJECT = Path(__file__).with_name("shop")
FILES = Sample(days=6).files()
SNAPSHOTS = ["by_time", "by_values", "renamed", "paying", "with_prices"]


@dataclass
class Pair:
    """Two copies of the project."""

    dbt: Dbt
    lakesnap: Lakesnap

    @staticmethod
    def create(binary: Path, folder: Path) -> Pair:
        pair = Pair(Dbt(folder / "dbt"), Lakesnap(binary, folder / "lakesnap"))
        for tool in pair.tools:
            shutil.copytree(PROJECT, tool.folder, dirs_exist_ok=True)
        return pair

    @property
    def tools(self) -> list[Tool]:
        return [self.dbt, self.lakesnap]

    def snapshot(self, day: int, *tools: Tool) -> None:
        self.dbt.set_clock(moment(day))
        for tool in tools:
            (tool.folder / "data/customers.parquet").write_bytes(FILES[day])
            tool.run("snapshot", *([] if tool is self.dbt else ["--as-of", moment(day).isoformat()]))

    def dbt_table(self, name: str) -> Any:
        with duckdb.connect(self.dbt.database, read_only=True) as db:
            return db.sql(f"from history.{name}").to_arrow_table()

    def assert_equal_tables(self) -> None:
        for name in SNAPSHOTS:
            ours = rows(Folder.on_disk(self.lakesnap.folder / "warehouse/history" / name))
            assert ours.total() > 50
            assert ours == as_rows(self.dbt_table(name)), name


@pytest.fixture(scope="module")
def pair(binary: Path, tmp_path_factory: pytest.TempPathFactory) -> Pair:
    pair = Pair.create(binary, tmp_path_factory.mktemp("shop"))
    for day in range(4):
        pair.snapshot(day, *pair.tools)
    return pair


def test_equal_snapshots(pair: Pair) -> None:
    pair.assert_equal_tables()


def test_equal_freshness(pair: Pair) -> None:
    verdicts = []
    for tool in pair.tools:
        tool.run("source", "freshness", exits=(1,))
        results = tool.artifact("sources.json")["results"]
        verdicts.append({r["unique_id"]: (r["status"], r["max_loaded_at"], r["criteria"]) for r in results})
    assert verdicts[1] == verdicts[0]
    assert {status for status, *_ in verdicts[0].values()} == {"pass", "warn", "error"}


def test_equal_test_verdicts(pair: Pair) -> None:
    pair.dbt.run("run")
    verdicts = []
    for tool in pair.tools:
        tool.run("test", exits=(1,))
        results = tool.artifact("run_results.json")["results"]
        verdicts.append({r["unique_id"].split(".")[2]: (r["status"], r["failures"]) for r in results})
    assert verdicts[1] == verdicts[0]
    assert {status for status, _ in verdicts[0].values()} == {"pass", "warn", "fail"}


@pytest.mark.parametrize(
    "selection",
    [
        "--select by_*",
        "--select +paying",
        "--select 1+with_prices by_time+",
        "--select @paying_customers",
        "--select source:raw.plans+",
        "--select tag:daily,+current_customers tag:money",
        "--select path:snapshots/blocks.sql --exclude paying",
        "--select source:raw+ --exclude tag:daily resource_type:test",
        "--select test_name:unique config.strategy:check",
    ],
)
def test_equal_selections(pair: Pair, selection: str) -> None:
    theirs, ours = (tool.run("list", "--quiet", "--output", "name", *selection.split()).stdout for tool in pair.tools)
    assert theirs.split()
    assert sorted(ours.split()) == sorted(theirs.split())


def test_import_takes_over_from_dbt(binary: Path, tmp_path: Path) -> None:
    pair = Pair.create(binary, tmp_path)
    for day in range(3):
        pair.snapshot(day, pair.dbt)
    for name, export in zip(SNAPSHOTS, ["a.parquet", "b.csv", "c.parquet", "delta", "e.parquet"], strict=True):
        history = pair.dbt_table(name)
        if export == "delta":
            write_deltalake(tmp_path / export, history)
        else:
            duckdb.from_arrow(history).query("history", f"copy history to '{tmp_path / export}'")
        pair.lakesnap.run("import", name, "--from", tmp_path / export)
    for day in range(3, 6):
        pair.snapshot(day, *pair.tools)
    pair.assert_equal_tables()
