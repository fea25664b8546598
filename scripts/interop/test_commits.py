"""Commits are exclusive and durable."""

import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

import pytest

from scripts.support.folders import Folder
from scripts.support.projects import SNAPSHOT, Lakesnap, Tool, finish
from scripts.support.samples import Sample, moment
from scripts.support.servers import tool
from scripts.support.tables import open_table, rows


def test_eight_runs_at_once_apply_each_extract_once(lakesnap: Lakesnap, store: Folder) -> None:
    sample = Sample(days=12)
    table = lakesnap.define(store, sample.publish(store / "raw"), **sample.config)
    for process in [lakesnap.start("snapshot") for _ in range(8)]:
        finish(process)
    assert rows(table) == sample.history()
    assert open_table(table).version() == sample.days - 1
    lakesnap.run("verify", SNAPSHOT)


@dataclass
class Call:
    """A system call, and the lines of the trace on which it began and ended."""

    text: str
    began: int
    ended: int


def parse_trace(trace: str) -> list[Call]:
    calls, latest = [], {}
    for number, line in enumerate(trace.splitlines()):
        thread, text = line.split(maxsplit=1)
        if not text.startswith("<..."):
            latest[thread] = Call(text, number, number)
            calls.append(latest[thread])
        latest[thread].ended = number
    return calls


@pytest.mark.skipif(sys.platform != "linux", reason="strace is Linux's")
@pytest.mark.parametrize("deletion_vectors", [False, True])
def test_a_commit_reaches_the_disk_after_its_files(lakesnap: Lakesnap, disk: Folder, deletion_vectors: bool) -> None:
    sample, trace = Sample(), lakesnap.folder / "trace"
    table = lakesnap.define(disk, sample.publish(disk / "raw"), deletion_vectors=deletion_vectors, **sample.config)
    strace = [tool("strace"), "-f", "-y", "-s", "4096", "-o", str(trace), "-e", "trace=fsync,fdatasync,?link,linkat"]
    traced = Tool([*strace, *lakesnap.program], lakesnap.folder)

    for day in range(3):
        before = table.files().keys()
        traced.run("snapshot", "--as-of", moment(day).isoformat())
        calls, commit = parse_trace(trace.read_text()), Path(table.path, f"_delta_log/{day:020}.json")

        def synced(path: Path, after: int = -1, calls: list[Call] = calls) -> int:
            ends = [
                c.ended
                for c in calls
                if c.began > after and re.match(rf"f\w*sync\(\d+<{re.escape(str(path))}>", c.text)
            ]
            assert ends, f"{path} was not synced in time"
            return min(ends)

        (link,) = (call for call in calls if f'"{commit}"' in call.text)
        draft = Path(re.findall(r'"([^"]+)"', link.text)[0])
        assert synced(draft) < link.began
        synced(commit.parent, after=link.ended)

        new_files = {name for name in table.files().keys() - before if not name.startswith("_delta_log/")}
        added = {
            unquote(line["add"]["path"]) for line in map(json.loads, commit.read_text().splitlines()) if "add" in line
        }
        assert new_files & added
        for file in (Path(table.path, name) for name in new_files):
            # A small file is synced under a draft name, and then linked.
            placed = next((call for call in calls if f'"{file}"' in call.text), None)
            if placed:
                assert synced(Path(re.findall(r'"([^"]+)"', placed.text)[0])) < placed.began
            assert synced(file.parent, after=placed.ended if placed else synced(file)) < link.began
