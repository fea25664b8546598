"""180 published states of the S&P 500 list, from github.com/datasets/s-and-p-500-companies (PDDL).

They are not in this repository. `LAKESNAP_REAL_DATA` names a folder that holds them as `sp500/20140308T172357.csv` and
so on, each named by its UTC commit time, beside `sp500-ragged.csv`, a state with a row of the wrong length.
"""

import csv
import datetime as dt
import io
import os
from pathlib import Path

import pytest

from scripts.support.folders import Folder
from scripts.support.projects import SNAPSHOT, Lakesnap
from scripts.support.tables import open_table, rows

DATA = Path(os.environ.get("LAKESNAP_REAL_DATA", "")).resolve()
CONFIG = {"unique_key": "Symbol", "strategy": "check", "check_cols": "all", "hard_deletes": "invalidate"}

pytestmark = pytest.mark.skipif("LAKESNAP_REAL_DATA" not in os.environ, reason="LAKESNAP_REAL_DATA is not set")


def test_figures(lakesnap: Lakesnap, store: Folder) -> None:
    Folder.on_disk(DATA / "sp500").copy_to(store / "raw")
    table = lakesnap.define(store, f"{store.url}/raw/{{as_of}}.csv", **CONFIG)
    for _ in range(2):
        lakesnap.run("snapshot")
        assert open_table(table).version() + 1 == 180
    versions = [dict(row) for row in rows(table).elements()]
    assert len(versions) == 4290
    assert len({version["Symbol"] for version in versions}) == 800
    assert sum(version["dbt_valid_to"] is None for version in versions) == 503


def test_aliases_make_no_false_history(lakesnap: Lakesnap, disk: Folder) -> None:
    columns = [{"name": "Security", "aliases": ["Name", "Company"]}, {"name": "GICS Sector", "aliases": ["Sector"]}]
    members = {"name": "members", "external": {"location": f"{DATA}/sp500/{{as_of}}.csv"}, "columns": columns}
    snapshot = {"name": SNAPSHOT, "relation": "source('index', 'members')", "config": CONFIG}
    lakesnap.configure(disk, sources=[{"name": "index", "tables": [members]}], snapshots=[snapshot])
    lakesnap.run("backfill")
    assert rows(disk / SNAPSHOT).total() == 3284


def records(text: str) -> list[list[tuple[str, str]]]:
    """The cells that hold something, since `show` has every column that the table has ever had."""
    return sorted(
        sorted((name.strip().lower(), value) for name, value in record.items() if value)
        for record in csv.DictReader(io.StringIO(text))
    )


def test_show_gives_back_every_extract(lakesnap: Lakesnap, disk: Folder) -> None:
    lakesnap.define(disk, f"{DATA}/sp500/{{as_of}}.csv", **CONFIG)
    lakesnap.run("backfill")
    extracts = sorted((DATA / "sp500").glob("*.csv"))
    assert len(extracts) == 180
    for extract in extracts:
        as_of = dt.datetime.fromisoformat(extract.stem).isoformat()
        shown = lakesnap.run("show", SNAPSHOT, "--as-of", as_of, "--format", "csv").stdout
        assert records(shown) == records(extract.read_text("utf-8-sig")), extract.name


def test_a_ragged_row_is_refused_by_its_line(lakesnap: Lakesnap, disk: Folder) -> None:
    ragged = DATA / "sp500-ragged.csv"
    header, *body = csv.reader(ragged.read_text().splitlines())
    line = next(number for number, cells in enumerate(body, start=2) if len(cells) != len(header))
    table = lakesnap.define(disk, str(ragged), **CONFIG)
    assert f"line {line}" in lakesnap.run("snapshot", exits=(1,)).stderr
    assert not rows(table)
