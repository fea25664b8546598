"""A small seeded series of extracts, and a naive model of the history that it makes."""

import datetime as dt
import hashlib
import random
from collections import Counter
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from scripts.support.folders import Folder
from scripts.support.projects import strategy_config
from scripts.support.tables import Rows, as_row

Record = dict[str, Any]

SHORT_LIVED_KEY = 0
"""In the first two extracts only, with an email address that no other key has."""


def moment(day: int) -> dt.datetime:
    """When a day's extract was taken."""
    return dt.datetime(2025, 3, 1) + dt.timedelta(days=day)


def parquet(table: Any, **options: object) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, **options)
    return bytes(sink.getvalue())


@dataclass(frozen=True)
class Sample:
    seed: int = 0
    days: int = 6
    keys: int = 60
    strategy: str = "check"
    hard_deletes: str = "invalidate"
    note_bytes: int = 0
    """Gives each row a note of this length. At 200,000, files are large enough for an object store to copy."""

    @property
    def config(self) -> dict[str, object]:
        return {"unique_key": "id", "hard_deletes": self.hard_deletes, **strategy_config(self.strategy)}

    def extracts(self) -> list[list[Record]]:
        """Each day some keys change, some go, and some arrive or return with new values."""
        rng = random.Random(self.seed)
        live: dict[int, Record] = {}
        extracts = []
        for day in range(self.days):
            for key in range(self.keys):
                draw = rng.random()
                is_due = day < 2 if key == SHORT_LIVED_KEY else draw > (0.7 if day else 0.1)
                if is_due:
                    live[key] = {
                        "id": key,
                        "email": f"user{key}@shop.example",
                        "plan": rng.choice(["free", "pro", "légère", "", None]),
                        "balance": Decimal(rng.randrange(-(10**6), 10**6)).scaleb(-2),
                        "updated_at": moment(day) - dt.timedelta(microseconds=rng.randrange(1, 80_000 * 10**6)),
                    }
                    if self.note_bytes:
                        live[key]["note"] = rng.randbytes(self.note_bytes)
                elif key == SHORT_LIVED_KEY or draw < 0.04:
                    live.pop(key, None)
            extracts.append(rng.sample(list(live.values()), len(live)))
        return extracts

    def files(self) -> list[bytes]:
        types = [pa.int64(), pa.string(), pa.string(), pa.decimal128(12, 2), pa.timestamp("us")]
        schema = pa.schema(zip(["id", "email", "plan", "balance", "updated_at"], types, strict=True))
        if self.note_bytes:
            schema = schema.append(pa.field("note", pa.binary()))
        tables = (pa.Table.from_pylist(records, schema) for records in self.extracts())
        return [parquet(table, row_group_size=self.keys // 3) for table in tables]

    def publish(self, folder: Folder) -> str:
        """Writes the whole series, and returns its location."""
        for day, content in enumerate(self.files()):
            folder.write(f"{moment(day):%Y-%m-%d}/part-0.parquet", content)
        return f"{folder.url}/{{as_of}}/"

    def history(self, days: int | None = None) -> Rows:
        """The table after the first few extracts, or after all."""
        versions: list[Record] = []
        current: dict[int, Record] = {}

        def begin(record: Record, identity: object, start: dt.datetime, is_deleted: bool) -> None:
            text = f"{identity}|{start:%Y-%m-%d %H:%M:%S.%f}".rstrip("0").rstrip(".")
            meta = {"dbt_updated_at": start, "dbt_valid_from": start, "dbt_valid_to": None}
            flag = {"dbt_is_deleted": str(is_deleted)} if self.hard_deletes == "new_record" else {}
            current[record["id"]] = record | meta | flag | {"dbt_scd_id": hashlib.md5(text.encode()).hexdigest()}
            versions.append(current[record["id"]])

        for day, records in enumerate(self.extracts()[:days]):
            for record in records:
                old = current.get(record["id"])
                if old is None or old["updated_at"] != record["updated_at"]:
                    start = record["updated_at"] if self.strategy == "timestamp" else moment(day)
                    if old:
                        old["dbt_valid_to"] = start
                    begin(record, record["id"], start, is_deleted=False)
            for key in current.keys() - {record["id"] for record in records}:
                if self.hard_deletes != "ignore" and current[key].get("dbt_is_deleted") != "True":
                    old = current.pop(key)
                    old["dbt_valid_to"] = moment(day)
                    if self.hard_deletes == "new_record":
                        begin(old, old["dbt_scd_id"], moment(day), is_deleted=True)
        return Counter(map(as_row, versions))
