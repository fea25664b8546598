"""Under a dialect, SQL gives the value that the real engine gives, or is refused."""

import datetime as dt
import functools
import math
import re
import threading
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from scripts.support.projects import Lakesnap, write_files
from scripts.support.sql_engines import ENGINES, Engine, Failed, Rejected, remembering

LINES = Path(__file__).with_name("expressions.sql").read_text().splitlines()
CASES = [line for line in LINES if line and not line.startswith("--")]

DATES = ["2026-01-04", "2024-02-29", "2025-12-31", "1969-07-20", "2026-03-31", None]
TIMES = ["08:30:15", "23:59:59.5", "00:00:00", "20:17:40.123456", "12:00:00.12", None]
STAMPS = [
    dt.datetime.fromisoformat(f"{date} {time}") if date else None for date, time in zip(DATES, TIMES, strict=True)
]
JSON = '{"n": 1.50, "a": "x", "o": {"k": "v\\"", "b": [1, 2]}, "l": [10, "y"], "z": null}'


def decimals(text: str, precision: int, scale: int) -> Any:
    return pa.array([*map(Decimal, text.split()), None], pa.decimal128(precision, scale))


TABLE = pa.table(
    {
        "id": pa.array(range(1, 7), pa.int32()),
        "i": pa.array([7, -7, 0, 2, 12345, None], pa.int32()),
        "j": pa.array([2, 3, 0, -2, None, 7], pa.int32()),
        "b": pa.array([10, -3, 0, 1767515415123, 70000, None], pa.int64()),
        "d": decimals("10.25 -2.50 0.00 1234567.89 0.05", 10, 2),
        "e": decimals("3.1416 0.0050 -99.9995 7.0000 12345.6789", 12, 4),
        "f": pa.array([2.5, -0.125, 100.0, 1234567.875, 0.1, None]),
        "r": pa.array([0.1, 2.5, -1.0, 1234567.9, 100.0, None], pa.float32()),
        "s": ["a-b-c", "  Abc ", "", "a_b\\c", "abcdef", None],
        "u": ["Éléphant", "straße", "İstanbul", "ΟΔΟΣ", "\t\u00a0x\u00a0", None],
        "n": ["7", "-2.5", "007", "1234.56", " 12", None],
        "y": ["true", "f", "yes", "0", "maybe", None],
        "w": ["2026-01-04", "2026-01-04 08:30:15", "2026-01-04T08:30:15.25Z", "2026-01-04 23:30:00+02:00", "x", None],
        "o": [True, False, True, False, True, None],
        "dt": [dt.date.fromisoformat(date) if date else None for date in DATES],
        "ts": pa.array(STAMPS, pa.timestamp("us")),
        "tz": pa.array(STAMPS[1:] + STAMPS[:1], pa.timestamp("us", "UTC")),
        "l": pa.array([[1, 2, 3], [], [None, 5], [4], [6, None, 6], None], pa.list_(pa.int32())),
        "st": [{"a": 1, "b": "x"}, {"a": None, "b": "y"}, None, {"a": 4, "b": None}, {"a": 5, "b": ""}, None],
        "js": [JSON, '{"a": 5, "n": 2.0}', "{}", "[1]", '{"a": "\\u00e9", "n": -3}', None],
    }
)
READS_TABLE = re.compile(rf"\b({'|'.join(TABLE.column_names)})\b")


def comparable(value: Any) -> object:
    """A value with its kind. Integers and decimals are one kind, and a time without a zone is taken at UTC."""
    match value:
        case bool() | None:
            return value
        case int() | Decimal():
            return ("exact", Decimal(value))
        case float():
            return ("float", "nan" if math.isnan(value) else value)
        case dt.datetime():
            return value.astimezone(dt.UTC) if value.tzinfo else value.replace(tzinfo=dt.UTC)
        case list():
            return tuple(map(comparable, value))
        case _:
            return value if isinstance(value, str | dt.date) else repr(value)


def as_bag(rows: Sequence[Sequence[Any]]) -> Counter[object]:
    return Counter(tuple(map(comparable, row)) for row in rows)


class Project:
    """Runs queries in one dialect, or in none."""

    def __init__(self, lakesnap: Lakesnap, table: Path, dialect: str | None) -> None:
        self.lakesnap = lakesnap
        self.query = functools.cache(self._query)
        sources = [{"name": "raw", "tables": [{"name": "t", "external": {"location": str(table)}}]}]
        files = {
            "dbt_project.yml": {"name": "shop"},
            "snapshots.yml": {"sources": sources} | ({"dialect": dialect} if dialect else {}),
            "models/t.sql": "select * from {{ source('raw', 't') }}",
        }
        write_files(lakesnap.folder, files)

    def _query(self, sql: str) -> tuple[int, Counter[object] | str]:
        output = self.lakesnap.folder / f"{threading.get_ident()}.parquet"
        done = self.lakesnap.run("query", f"{{% raw %}}{sql}{{% endraw %}}", "--output", output, exits=(0, 1, 2))
        if done.returncode:
            return done.returncode, done.stderr
        return 0, as_bag(list(zip(*(column.to_pylist() for column in pq.read_table(output).columns), strict=True)))


class Comparison:
    def __init__(self, project: Project, engine: Engine, must_fail_too: bool) -> None:
        self.must_fail_too = must_fail_too
        self.project = project
        self.engine = engine
        self.equal: set[str] = set()
        self.differences: list[str] = []
        self.refused: list[str] = []
        with ThreadPoolExecutor(3) as threads:
            list(threads.map(self.check, CASES))

    def check(self, case: str, row: int | None = None) -> None:
        """A row that either side fails on would hide the others, so they are then tried one by one."""
        is_query = case.startswith(("select", "with"))
        sql = case if is_query else f"select id, {case} as v from t" + (f" where id = {row}" if row else "")
        theirs = self.engine(sql)
        if isinstance(theirs, Rejected):
            return
        fails = isinstance(theirs, Failed)
        status, ours = self.project.query(sql)
        if (status == 1 or (status == 0 and fails)) and row is None and not is_query and READS_TABLE.search(case):
            for each in TABLE["id"].to_pylist():
                self.check(case, each)
        elif status and "bug in lakesnap" not in ours:
            self.refused += [] if fails else [f"{sql}: {ours}"]
        elif self.must_fail_too if isinstance(theirs, Failed) else ours != as_bag(theirs):
            self.differences.append(f"{sql}\n  ours:   {ours}\n  theirs: {theirs}")
        elif not fails:
            self.equal.add(case)


@pytest.fixture(scope="module")
def table(tmp_path_factory: pytest.TempPathFactory) -> Path:
    path = tmp_path_factory.mktemp("dialects") / "t.parquet"
    pq.write_table(TABLE, path)
    return path


@pytest.fixture(scope="module")
def without_dialect(binary: Path, table: Path) -> Project:
    return Project(Lakesnap(binary, table.parent / "project"), table, None)


@pytest.mark.parametrize("name", ENGINES)
def test_no_other_value_than_the_engine_gives(
    lakesnap: Lakesnap, table: Path, without_dialect: Project, name: str
) -> None:
    with ENGINES[name](table) as run:
        engine = remembering(run)
        own = Comparison(Project(lakesnap, table, name), engine, must_fail_too=True)
        # With no dialect, an integer that overflows here may fit in another warehouse.
        common = Comparison(without_dialect, engine, must_fail_too=False)
    print(*own.refused, f"{name}: {len(own.equal)} equal, and {len(common.equal)} with no dialect", sep="")
    assert not own.differences + common.differences, "\n".join([*own.differences, "no dialect:", *common.differences])
    assert len(own.equal) >= 500
    assert len(common.equal) >= 250
