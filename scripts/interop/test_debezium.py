"""The real Debezium on a real PostgreSQL: whatever the database goes through, the live rows must equal its own."""

import csv
import datetime as dt
import io
import json
import random
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from operator import itemgetter
from pathlib import Path
from typing import Any

from scripts.support.folders import Folder
from scripts.support.postgres import USER, Postgres, postgres
from scripts.support.projects import Lakesnap
from scripts.support.servers import START_SECONDS, tool
from scripts.support.tables import scan

CAPTURE = Path(__file__).parent / "debezium"
FORMATS = ["envelope", "schemaless", "flattened", "avro"]
TABLE = """create table items (
    id int primary key, name text, body text, blob bytea, tags text[], price numeric(12, 2), ratio numeric,
    born date, seen timestamp, paid timestamptz, opens time, weight float8, sold boolean)"""
KEYS = 40
SEED = 1


def values(rng: random.Random) -> dict[str, str]:
    """SQL for each column. Random text of this length does not compress, so Postgres stores it apart from its row."""
    moment = dt.datetime(1950, 1, 1) + dt.timedelta(microseconds=rng.randrange(3 * 10**15))

    def large() -> str:
        return rng.randbytes(6000).hex()

    columns = {
        "name": rng.choice(["'007'", "'3.10'", "''", "'Zoë'"]),
        "body": f"'{large()}'",
        "blob": f"'\\x{large()}'",
        "tags": f"array['{large()}', 'b']",
        "price": str(Decimal(rng.randrange(-(10**9), 10**9)) / 100),
        "ratio": str(Decimal(rng.randrange(10**6)) / 10 ** rng.randrange(4)),
        "born": f"'{moment.date()}'",
        "seen": rng.choice([f"'{moment}'", "'infinity'"]),
        "paid": f"'{moment}+02'",
        "opens": f"'{moment.time()}'",
        "weight": repr(rng.random()),
        "sold": rng.choice(["true", "false"]),
    }
    return {name: "null" if rng.random() < 0.1 else value for name, value in columns.items()}


def statement(rng: random.Random) -> str:
    key, row = rng.randrange(KEYS), values(rng)
    changes = ", ".join(f"{name} = {row[name]}" for name in rng.sample(sorted(row), 2))
    other = rng.randrange(KEYS)
    return rng.choice(
        [
            *[f"insert into items values ({key}, {', '.join(row.values())}) on conflict do nothing"] * 3,
            *[f"update items set {changes} where id = {key}"] * 3,
            f"update items set sold = not sold where id % 5 = {key % 5}",
            f"update items set id = {other} where id = {key} and not exists (select from items where id = {other})",
            f"delete from items where id = {key}",
        ]
    )


def transactions(rng: random.Random, count: int) -> str:
    def one() -> list[str]:
        return ["begin", *(statement(rng) for _ in range(rng.randint(1, 4))), rng.choice(["commit"] * 9 + ["rollback"])]

    return "".join(f"{line};\n" for _ in range(count) for line in one())


def libraries(folder: Path) -> str:
    listing = folder / "classpath"
    goal = ["dependency:build-classpath", f"-Dmdep.outputFile={listing}"]
    subprocess.run([tool("mvn"), "--batch-mode", "--quiet", "--file", CAPTURE / "pom.xml", *goal], check=True)
    return listing.read_text()


@contextmanager
def capturing(database: Postgres, folder: Path, first_file: int) -> Iterator[subprocess.Popen[bytes]]:
    """Ends with a kill, before the engine has saved its position, so that the next one sends some events again."""
    settings = {
        "name": "shop",
        "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
        "plugin.name": "pgoutput",
        "database.hostname": "127.0.0.1",
        "database.port": database.port,
        "database.user": USER,
        "database.dbname": "postgres",
        "topic.prefix": "shop",
        "skipped.operations": "none",
        "max.batch.size": 20,
        "offset.storage": "org.apache.kafka.connect.storage.FileOffsetBackingStore",
        "offset.storage.file.filename": folder / "offsets",
        "offset.flush.interval.ms": 4000,
    }
    (folder / "engine.properties").write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
    arguments = [CAPTURE / "Capture.java", folder / "engine.properties", folder, str(first_file)]
    with (folder / "log").open("w") as log:
        engine = subprocess.Popen([tool("java"), "-cp", libraries(folder), *arguments], stdout=log, stderr=log)
    try:
        yield engine
    finally:
        engine.kill()
        engine.wait()


def events(folder: Path) -> list[Any]:
    files = sorted((folder / "schemaless").glob("part_*"), key=lambda file: int(file.stem.removeprefix("part_")))
    return [event for file in files for event in map(json.loads, file.read_text().splitlines()) if event]


def catch_up(database: Postgres, engine: subprocess.Popen[bytes], folder: Path) -> None:
    """Waits until every format has all that the database has committed."""
    mark = f"mark {time.time_ns()}"
    database.run(f"insert into items (id, name) values (-1, '{mark}') on conflict (id) do update set name = '{mark}'")
    deadline = time.monotonic() + START_SECONDS
    while not any(mark in file.read_text() for file in (folder / "envelope").glob("part_*")):
        assert engine.poll() is None, (folder / "log").read_text()[-4000:]
        assert time.monotonic() < deadline, (folder / "log").read_text()[-4000:]
        time.sleep(0.2)


def rows_of(database: Postgres) -> list[dict[str, object]]:
    readers: dict[str, Any] = {
        "id": int,
        "blob": lambda text: bytes.fromhex(text[2:]),
        "tags": lambda text: text.strip("{}").split(","),
        "price": Decimal,
        "ratio": Decimal,
        "born": dt.date.fromisoformat,
        "seen": lambda text: (dt.datetime.max if text == "infinity" else dt.datetime.fromisoformat(text)).replace(
            tzinfo=dt.UTC
        ),
        "paid": dt.datetime.fromisoformat,
        "weight": float,
        "sold": lambda text: text == "t",
    }
    text = database.run("copy (select * from items order by id) to stdout (format csv, header, null 'NULL')")
    return [
        {name: None if value == "NULL" else readers.get(name, str)(value) for name, value in row.items()}
        for row in csv.DictReader(io.StringIO(text))
    ]


def assert_equal(lakesnap: Lakesnap, disk: Folder, database: Postgres, formats: list[str]) -> None:
    lakesnap.run("snapshot", "--select", *formats)
    expected = rows_of(database)
    assert len(expected) > 5
    for name in formats:
        # Without a schema, these are all that JSON holds as they are.
        columns = ["id", "body", "tags", "weight", "sold"] if name == "schemaless" else list(expected[0])
        versions = sorted(scan(disk / name).read_all().to_pylist(), key=itemgetter("id"))
        live = [{column: row[column] for column in columns} for row in versions if row["dbt_valid_to"] is None]
        assert live == [{column: row[column] for column in columns} for row in expected], name
        assert "debezium_unavailable" not in str(versions), name
    lakesnap.run("verify")


def test_the_live_rows_equal_the_database(lakesnap: Lakesnap, disk: Folder, tmp_path: Path) -> None:
    rng = random.Random(SEED)
    config = {"extract": "changes", "unique_key": "id", "strategy": "check", "check_cols": "all"}
    external = {"file_format": "debezium"}
    snapshots = [
        {"name": name, "relation": f"{tmp_path}/{name}/", "external": external, "config": config} for name in FORMATS
    ]
    lakesnap.configure(disk, snapshots=snapshots)
    with postgres() as database:
        database.run(f"{TABLE}; {transactions(rng, 40)}")
        with capturing(database, tmp_path, first_file=1) as engine:
            # These go on while the engine starts and takes its snapshot.
            while not events(tmp_path):
                assert engine.poll() is None, (tmp_path / "log").read_text()[-4000:]
                database.run(transactions(rng, 1))
                time.sleep(0.2)
            for _ in range(3):
                database.run(transactions(rng, 30))
                catch_up(database, engine, tmp_path)
                assert_equal(lakesnap, disk, database, FORMATS)
            database.run(transactions(rng, 30))
            catch_up(database, engine, tmp_path)
        database.run(transactions(rng, 30))
        with capturing(database, tmp_path, first_file=1000) as engine:
            catch_up(database, engine, tmp_path)
            assert_equal(lakesnap, disk, database, FORMATS)
            database.run(f"truncate items; {transactions(rng, 30)}")
            catch_up(database, engine, tmp_path)
            # Debezium's own flattening drops a truncate.
            assert_equal(lakesnap, disk, database, [name for name in FORMATS if name != "flattened"])

    seen = events(tmp_path)
    places = [(event["op"], event["source"]["lsn"]) for event in seen if event["op"] != "r"]
    assert {event["op"] for event in seen} == set("rcudt")
    assert len(set(places)) < len(places), "no event came twice"
    assert any(event["op"] == "c" and "debezium_unavailable" in str(event) for event in seen), "no key was updated"
