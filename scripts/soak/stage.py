"""A small table part-way through its series, the commands that write to it, and what each may leave behind."""

import json
import random
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from scripts.support.folders import Folder
from scripts.support.projects import SNAPSHOT, Lakesnap
from scripts.support.samples import SHORT_LIVED_KEY, Sample, moment
from scripts.support.tables import Rows, rows

APPLIED, ROLLED_BACK_TO = 4, 3
"""How many extracts the table holds at the start, and after the rollback."""
LARGE_NOTE_BYTES = 200_000


@dataclass(frozen=True)
class Store:
    folder: Folder
    gateway: str | None = None
    """The URL of a proxy by which lakesnap reaches it."""
    has_large_files: bool = False
    """Only these are spliced with ranged copies."""


@dataclass(frozen=True)
class Command:
    name: str
    arguments: list[str]
    states: list[Rows]
    """Each table that a reader may see, from the one before the command to the one after it."""
    needs_table: bool = True


def without_erased_key(table: Rows) -> Rows:
    return Counter({row: count for row, count in table.items() if dict(row)["id"] != SHORT_LIVED_KEY})


@dataclass
class Stage:
    """One seeded snapshot definition on one store. Every trial starts from a copy of its table."""

    sample: Sample
    deletion_vectors: bool
    change_feed: bool
    one_commit: bool
    """The table starts as one backfill, so a rollback has no commit to return to."""
    store: Folder
    gateway: str | None
    lakesnap: Lakesnap
    durations: dict[str, float] = field(default_factory=dict)

    @staticmethod
    def create(binary: Path, rng: random.Random, store: Store, name: str, projects: Path) -> Stage:
        sample = Sample(
            seed=rng.randrange(2**32),
            days=APPLIED + 3,
            strategy=rng.choice(["timestamp", "check"]),
            hard_deletes=rng.choice(["invalidate", "new_record", "ignore"]),
            note_bytes=LARGE_NOTE_BYTES * store.has_large_files,
        )
        lakesnap = Lakesnap(binary, projects / name)
        if store.has_large_files:
            # Files count as full, so their splices begin early, and small ones are joined.
            lakesnap.env["LAKESNAP_TUNING"] = json.dumps({"least_file_rows": sample.keys})
        has_vectors = rng.random() < 0.35 and not store.has_large_files
        return Stage(
            sample, has_vectors, rng.random() < 0.35, rng.random() < 0.35, store.folder / name, store.gateway, lakesnap
        )

    def __post_init__(self) -> None:
        self.relation = self.sample.publish(self.store / "raw")
        self.prepared = self.define(self.store / "prepared")
        self.lakesnap.run("backfill" if self.one_commit else "snapshot", "--as-of", moment(APPLIED - 1).isoformat())
        self.table = self.define()

        history = [self.sample.history(days) for days in range(self.sample.days + 1)]
        start, self.complete = history[APPLIED], history[-1]
        to = moment(ROLLED_BACK_TO - 1).isoformat()
        commands = [
            Command("first run", ["snapshot"], history, needs_table=False),
            Command("first backfill", ["backfill"], history, needs_table=False),
            Command("import", ["import", SNAPSHOT, "--from", self.prepared.url], [Counter(), start], needs_table=False),
            Command("snapshot", ["snapshot"], history[APPLIED:]),
            Command("backfill", ["backfill"], history[APPLIED:]),
            Command("rebuild", ["backfill", "--rebuild"], [start, self.complete]),
            Command("replay", ["replay", "--from", moment(ROLLED_BACK_TO - 1).isoformat()], [start, self.complete]),
            Command("rollback", ["rollback", SNAPSHOT, "--to", to], [start, history[ROLLED_BACK_TO]]),
            Command("erase", ["erase", SNAPSHOT, str(SHORT_LIVED_KEY)], [start, without_erased_key(start)]),
            Command("vacuum", ["vacuum", SNAPSHOT, "--retain", "0s"], [start]),
        ]
        self.commands = {command.name: command for command in commands}

    def __str__(self) -> str:
        return f"{self.sample}, {self.deletion_vectors=}, {self.change_feed=}, {self.one_commit=}, in {self.store.url}"

    def define(
        self, warehouse: Folder | None = None, relation: str | None = None, gateway: str | None = None, **options: str
    ) -> Folder:
        """Points the project at the trials' table, unless told otherwise, with further storage options."""
        warehouse = warehouse or self.store / "trial"
        gateway = gateway or self.gateway
        reached = warehouse.through(gateway) if gateway else warehouse
        self.lakesnap.define(
            Folder(reached.url, reached.options | options),
            relation or self.relation,
            deletion_vectors=self.deletion_vectors,
            table_properties={"delta.enableChangeDataFeed": str(self.change_feed).lower()},
            **self.sample.config,
        )
        return warehouse / SNAPSHOT

    def reset(self, with_table: bool) -> None:
        self.define()
        (self.store / "trial").clear()
        if with_table:
            self.prepared.copy_to(self.table)

    def pick(self, rng: random.Random) -> Command:
        """A command, with the table ready for it."""
        command = rng.choice(list(self.commands.values()))
        self.duration(command)
        self.reset(command.needs_table)
        return command

    def duration(self, command: Command) -> float:
        """The seconds that a fault-free run takes. The first call for a command replaces the table."""
        if command.name not in self.durations:
            self.reset(command.needs_table)
            start = time.perf_counter()
            self.lakesnap.run(*command.arguments)
            self.durations[command.name] = time.perf_counter() - start
            assert rows(self.table) == command.states[-1], f"{command.name} is wrong even without a fault"
        return self.durations[command.name]

    def recover(self, command: Command, succeeded: bool) -> None:
        """After a fault, the table must be wholly old or wholly new, and running again must finish the job."""
        self.define()
        found, goal = rows(self.table), command.states[-1]
        assert found in command.states, f"{command.name} left a table that is neither old nor new"
        assert found == goal or not succeeded, f"{command.name} exited 0 with its work undone"
        if found:
            self.lakesnap.run("verify", SNAPSHOT)
        # An import that has landed may be refused the second time, since its target exists.
        self.lakesnap.run(*command.arguments, exits=(0, 1) if command.name == "import" and found else (0,))
        assert rows(self.table) == goal, f"running {command.name} again gave another table"
        self.finish_series(erased=command.name == "erase")

    def finish_series(self, erased: bool) -> None:
        if erased:
            for name in self.table.files():
                if name.endswith(".parquet") and not name.startswith("_delta_log"):
                    assert not self._holds_erased_key(name), f"{name} still holds the erased key"
        self.lakesnap.run("snapshot")
        expected = without_erased_key(self.complete) if erased else self.complete
        assert rows(self.table) == expected, "the rest of the series gave another history"

    def _holds_erased_key(self, name: str) -> bool:
        content = self.table.read(name)
        try:
            return SHORT_LIVED_KEY in pq.read_table(pa.BufferReader(content), columns=["id"])["id"].to_pylist()
        except pa.ArrowInvalid, OSError:
            # A killed run's unfinished file.
            return f"user{SHORT_LIVED_KEY}@".encode() in content
