"""No object under a table or `target/` holds a value that was erased, masked or expired, raw or decoded."""

import datetime as dt
import decimal
import hmac
import json
import random
import struct
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from scripts.support.folders import Folder
from scripts.support.projects import SNAPSHOT, Lakesnap
from scripts.support.tables import Rows, as_row, open_table, rows, scan

KEYS, DAYS = 60, 12
MASK_KEY = "the key of the masks"
EPOCH = dt.datetime(1970, 1, 1)

SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "text": pa.string(),
        "category": pa.dictionary(pa.int32(), pa.string()),
        "bytes": pa.binary(),
        "integer": pa.int64(),
        "double": pa.float64(),
        "decimal": pa.decimal128(18, 2),
        "date": pa.date32(),
        "time": pa.timestamp("us", "UTC"),
        "list": pa.list_(pa.string()),
        "struct": pa.struct({"number": pa.int64(), "text": pa.string()}),
        "map": pa.map_(pa.string(), pa.string()),
        "updated_at": pa.timestamp("us", "UTC"),
    }
)
VALUES = [name for name in SCHEMA.names if name not in ("id", "updated_at")]


def spellings(value: object) -> Iterator[bytes]:
    """How a value may stand in text, in a Parquet page, or in the `repr` of its decoded row."""
    match value:
        case dict():
            yield from spellings(list(value.values()))
        case list() | tuple():
            yield from (spelling for item in value for spelling in spellings(item))
        case bytes():
            yield value
        case dt.datetime():
            yield from (value.isoformat(separator)[:19].encode() for separator in "T ")
            yield struct.pack("<q", (value.replace(tzinfo=None) - EPOCH) // dt.timedelta(microseconds=1))
        case int() | float():
            yield str(value).encode()
            yield struct.pack("<q" if isinstance(value, int) else "<d", value)
        case _:
            yield str(value).encode()


def contents(folder: Folder) -> dict[str, bytes]:
    """Each file's bytes, followed by the text of its rows and its decompressed dictionaries if it is Parquet."""
    found = {}
    for name in folder.files():
        found[name] = raw = folder.read(name)
        if raw.startswith(b"PAR1"):
            with suppress(pa.ArrowInvalid):
                file = pq.ParquetFile(pa.BufferReader(raw))
                found[name] += json.dumps(file.read().to_pylist(), default=str).encode()
                texts = [field.name for field in file.schema_arrow if field.type == pa.string()]
                table = pq.ParquetFile(pa.BufferReader(raw), read_dictionary=texts).read(columns=texts)
                found[name] += str([part.dictionary.to_pylist() for text in table for part in text.chunks]).encode()
    return found


class Story:
    """A source in which every value is unique, and the snapshot of it."""

    def __init__(self, lakesnap: Lakesnap, store: Folder, seed: int) -> None:
        self.lakesnap, self.store, self.random = lakesnap, store, random.Random(seed)
        self.first_day = dt.datetime.now(dt.UTC).replace(hour=0, minute=0, second=0, microsecond=0)
        self.first_day -= dt.timedelta(days=DAYS)
        self.day = 0
        self.dates = self.random.sample(range(40_000, 2_000_000), 10_000)
        self.seconds = self.random.sample(range(1, 86_000), 10_000)
        self.source: dict[str, dict[str, Any]] = {}
        self.planted: list[dict[str, Any]] = []
        self.gone: set[bytes] = set()
        self.masks: dict[str, str] = {}
        self.config: dict[str, object] = {
            "unique_key": "id",
            "hard_deletes": self.random.choice(["invalidate", "new_record"]),
            "max_deletes": "100%",
            "deletion_vectors": seed % 3 == 1,
            "table_properties": {"delta.enableChangeDataFeed": seed % 4 < 2, "delta.checkpointInterval": 3},
        }
        self.config |= [
            {"strategy": "check", "check_cols": "all"},
            {"strategy": "timestamp", "updated_at": "updated_at"},
        ][seed % 2]
        # Small files make a small table take the paths of a large one.
        lakesnap.env |= {"LAKESNAP_MASK_KEY": MASK_KEY, "LAKESNAP_TUNING": '{"least_file_rows": 16}'}
        self.table = store / SNAPSHOT
        self.configure()

    def configure(self) -> None:
        columns = [{"name": name, "mask": mask} for name, mask in self.masks.items()]
        relation = f"{self.store.url}/raw/{{as_of}}.parquet"
        snapshot = {"name": SNAPSHOT, "relation": relation, "columns": columns, "config": self.config}
        self.lakesnap.configure(self.store, snapshots=[snapshot])

    def text(self) -> str:
        return f"{self.random.choice('!mz')}{self.random.getrandbits(64):016x}"

    def number(self) -> int:
        return self.random.randrange(10**14, 10**15)

    def plant(self, key: str) -> None:
        day = self.first_day + dt.timedelta(days=self.day)
        self.source[key] = {
            "id": key,
            "text": self.text(),
            "category": self.text(),
            "bytes": self.text().encode(),
            "integer": self.number(),
            "double": self.number() + 0.5,
            "decimal": decimal.Decimal(self.number() * 10 + 1).scaleb(-2),
            "date": EPOCH.date() + dt.timedelta(days=self.dates.pop()),
            "time": (EPOCH + dt.timedelta(days=self.dates.pop(), seconds=1)).replace(tzinfo=dt.UTC),
            "list": [self.text(), self.text()],
            "struct": {"number": self.number(), "text": self.text()},
            "map": [(self.text(), self.text())],
            "updated_at": day - dt.timedelta(seconds=self.seconds.pop()),
        }
        self.planted.append(self.source[key])

    def night(self) -> None:
        for key in self.random.sample(sorted(self.source), len(self.source) // 8):
            self.plant(key)
        for key in self.random.sample(sorted(self.source), len(self.source) // 30):
            del self.source[key]
        for _ in range(2 if self.source else KEYS):
            self.plant(self.text())
        content = pa.BufferOutputStream()
        pq.write_table(pa.Table.from_pylist(list(self.source.values()), SCHEMA), content, 20, store_schema=False)
        name = (self.first_day + dt.timedelta(days=self.day)).date()
        self.store.write(f"raw/{name}.parquet", content.getvalue().to_pybytes())
        self.day += 1
        self.lakesnap.run("snapshot")

    def rewrite_as_trino(self) -> None:
        """Trino's files have no ending, and Spark can put its own in folders."""
        table, content = open_table(self.table), pa.BufferOutputStream()
        pq.write_table(scan(self.table).read_all().cast(pa.schema(table.schema().to_arrow())), content)
        path = self.random.choice(["", "Xy/"]) + uuid.uuid4().hex
        self.table.write(path, content.getvalue().to_pybytes())
        add = {"path": path, "size": self.table.files()[path]}
        commit: list[object] = [{"add": add | {"partitionValues": {}, "modificationTime": 0, "dataChange": False}}]
        for old in pa.table(table.get_add_actions())["path"].to_pylist():
            commit.append({"remove": {"path": old, "dataChange": False}})
        self.table.write(f"_delta_log/{table.version() + 1:020}.json", "\n".join(map(json.dumps, commit)).encode())

    def upkeep(self) -> None:
        steps: list[Callable[[], object]] = [
            lambda: open_table(self.table).create_checkpoint(),
            lambda: self.lakesnap.run("vacuum", "--retain", "0s") if "keep_history" not in self.config else None,
        ]
        if not self.config["deletion_vectors"]:
            steps += [lambda: open_table(self.table).optimize.compact(), self.rewrite_as_trino]
        self.random.choice(steps)()

    def expect(self, arguments: list[str], change: Callable[[dict[str, Any]], dict[str, Any] | None]) -> None:
        """Runs a command, which must make just this change to each version."""
        changed = (change(dict(row)) for row in rows(self.table).elements())
        expected: Rows = Counter(as_row(row) for row in changed if row)
        self.lakesnap.run(*arguments)
        assert rows(self.table) == expected, arguments

    def forget(self, planted: list[dict[str, Any]], columns: list[str]) -> None:
        self.gone.update(spellings([row[column] for row in planted for column in columns]))

    def some_keys(self) -> list[str]:
        return self.random.sample(sorted({row["id"] for row in self.planted}), 4)

    def erase_keys(self) -> None:
        keys = self.some_keys()
        (self.lakesnap.folder / "keys.csv").write_text("\n".join(["id", *keys]))
        arguments = ["erase", SNAPSHOT, "--keys-from", "keys.csv", "--forever"]
        self.expect(arguments, lambda row: None if row["id"] in keys else row)
        self.forget([row for row in self.planted if row["id"] in keys], SCHEMA.names)

    def erase_columns(self) -> None:
        keys = self.some_keys()
        columns = self.random.sample([name for name in VALUES if self.masks.get(name) != "drop"], 3)
        arguments = ["erase", SNAPSHOT, "--columns", ",".join(columns), "--", *keys]
        self.expect(arguments, lambda row: row | dict.fromkeys(columns) if row["id"] in keys else row)
        self.forget([row for row in self.planted if row["id"] in keys], columns)
        # Later values of these columns are kept out too.
        for key in set(keys) & set(self.source):
            self.plant(key)
            self.forget([self.source[key]], columns)

    def mask(self) -> None:
        hashed = self.random.choice(["text", "category", "integer", "date"])
        dropped = self.random.choice(["bytes", "double", "decimal", "time", "list", "struct", "map"])
        is_new = hashed not in self.masks

        def masked(row: dict[str, Any]) -> dict[str, Any]:
            if is_new and row[hashed] is not None:
                row[hashed] = hmac.new(MASK_KEY.encode(), str(row[hashed]).encode(), "sha256").hexdigest()
            return {name: value for name, value in row.items() if name != dropped}

        self.masks |= {hashed: "hmac", dropped: "drop"}
        self.configure()
        self.expect(["snapshot"], masked)

    def expire(self) -> None:
        horizon = self.first_day + dt.timedelta(days=self.day - 3, minutes=3)
        self.config["keep_history"] = f"{(dt.datetime.now(dt.UTC) - horizon).total_seconds():.0f}s"
        self.configure()
        before = {dict(row)["updated_at"] for row in rows(self.table)}
        end = horizon.replace(tzinfo=None)
        self.expect(["vacuum"], lambda row: None if (row["dbt_valid_to"] or dt.datetime.max) <= end else row)
        expired = before - {dict(row)["updated_at"] for row in rows(self.table)}
        self.forget([row for row in self.planted if row["updated_at"].replace(tzinfo=None) in expired], VALUES)

    def check(self) -> None:
        self.forget(self.planted, list(self.masks))
        found = contents(self.table) | contents(Folder.on_disk(self.lakesnap.folder / "target"))
        gone = self.gone | {MASK_KEY.encode()}
        assert [(name, value) for name, content in found.items() for value in gone if value in content] == []


@pytest.mark.parametrize("seed", range(6))
def test_no_byte_of_what_was_erased_remains(lakesnap: Lakesnap, store: Folder, seed: int) -> None:
    story = Story(lakesnap, store, seed)
    steps = [story.erase_keys, story.erase_columns, story.mask, story.erase_keys, story.expire]
    story.random.shuffle(steps)
    story.night()
    story.night()
    everything = b"".join(contents(story.table).values())
    for value in story.planted[0].values():
        assert any(spelling in everything for spelling in spellings(value)), "the search must find what is there"
    for step in steps:
        story.night()
        story.upkeep()
        story.night()
        step()
        story.check()
    lakesnap.run("verify", "--deep")
