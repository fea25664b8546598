"""What crosses the link to an object store."""

import random
from pathlib import Path

import duckdb
import pyarrow as pa
import pytest

from scripts.bench.workload import Workload, as_of, select_list
from scripts.soak.proxy import proxy
from scripts.support.folders import Folder
from scripts.support.link import link_to
from scripts.support.projects import SNAPSHOT, Lakesnap, strategy_config
from scripts.support.samples import Sample, parquet
from scripts.support.servers import azurite
from scripts.support.tables import open_table, rows

GROUP_ROWS = 122_880
"""Of the workloads' row groups, each of which becomes a file that is large enough for a store to copy."""
LARGE = Sample(days=3, note_bytes=200_000)


def moved_by_second_run(lakesnap: Lakesnap, s3: Folder, extracts: list[Path], **config: object) -> int:
    with link_to(s3.server) as link:
        for day, extract in enumerate(extracts):
            Folder.on_disk(extract).copy_to(s3 / f"day-{day}")
            lakesnap.define(s3.through(link.url), f"{s3.url}/day-{day}/", unique_key="id", **config)
            lakesnap.run("snapshot", "--as-of", as_of(day).isoformat())
            traffic = link.take_traffic()
        lakesnap.run("verify", SNAPSHOT)
    return traffic.down + traffic.up


@pytest.mark.parametrize(
    ("shape", "groups", "strategy", "most"),
    [("customers", 2, "timestamp", 1.5), ("uuid", 2, "check", 1.8), ("wide", 1, "check", 1.3)],
)
def test_a_daily_run_moves_little_more_than_its_extract(
    lakesnap: Lakesnap, s3: Folder, tmp_path: Path, shape: str, groups: int, strategy: str, most: float
) -> None:
    workload = Workload(tmp_path, groups * GROUP_ROWS, shape, seed=11)
    extracts = [workload.extract(day) for day in range(2)]
    moved = moved_by_second_run(lakesnap, s3, extracts, hard_deletes="invalidate", **strategy_config(strategy))
    assert 1 < moved / (extracts[1] / "part-0.parquet").stat().st_size <= most


def test_a_few_changes_move_a_small_share_of_the_table(lakesnap: Lakesnap, s3: Folder, tmp_path: Path) -> None:
    workload = Workload(tmp_path, 2 * GROUP_ROWS)
    changed = (
        f"select {select_list('customers')} from (select n, 1 as changed from range(0, {workload.rows}, 1000) t(n))"
    )
    (tmp_path / "changes").mkdir()
    duckdb.sql(changed).write_parquet(str(tmp_path / "changes/part-0.parquet"))
    extracts = [workload.extract(0), tmp_path / "changes"]
    moved = moved_by_second_run(lakesnap, s3, extracts, extract="changes", **strategy_config("timestamp"))
    adds = pa.table(open_table(s3 / SNAPSHOT).get_add_actions())
    assert sum(adds["num_records"].to_pylist()) == workload.rows + 246
    assert moved <= 0.2 * sum(adds["size_bytes"].to_pylist())


def test_a_slow_link_finishes(lakesnap: Lakesnap, s3: Folder) -> None:
    """Downloads and uploads alike take longer than the `timeout`."""
    rng = random.Random(0)
    notes = [rng.randbytes(100_000) for _ in range(120)]
    s3.write("extract.parquet", parquet(pa.table({"id": range(120), "note": notes})))
    with link_to(s3.server, bytes_per_second=2e6) as link:
        slow = Folder(s3.url, s3.through(link.url).options | {"timeout": "4s", "max_retries": "0"})
        lakesnap.define(slow, f"{s3.url}/extract.parquet", unique_key="id", **strategy_config("check"))
        lakesnap.run("snapshot")
    assert sorted(dict(row)["note"] for row in rows(s3 / SNAPSHOT)) == sorted(notes)


def test_a_file_that_is_replaced_before_its_copy_is_not_copied(lakesnap: Lakesnap, s3: Folder) -> None:
    relation = LARGE.publish(s3 / "raw")
    table = lakesnap.define(s3, relation, **LARGE.config)
    lakesnap.run("snapshot", "--as-of", "2025-03-01")
    [name] = [name for name in table.files() if name.endswith(".parquet")]
    content = table.read(name)

    with proxy(s3.server, lambda _: None) as gateway:
        gateway.before_copy = lambda: table.write(name, content[:1000] + bytes(8) + content[1008:])
        lakesnap.define(s3.through(gateway.url), relation, **LARGE.config)
        assert "changed or disappeared while" in lakesnap.run("snapshot", exits=(1,)).stderr
    assert (gateway.copies, open_table(table).version()) == (0, 0)


@pytest.mark.parametrize("has_copies", [True, False])
def test_azure_copies_blocks_where_it_can(lakesnap: Lakesnap, has_copies: bool) -> None:
    with azurite() as container, proxy(container.server, lambda _: None, not has_copies) as copier:
        lakesnap.define(container.through(copier.url), LARGE.publish(container / "raw"), **LARGE.config)
        lakesnap.run("snapshot")
        lakesnap.run("verify", SNAPSHOT)
        assert rows(container / SNAPSHOT) == LARGE.history()
        assert (copier.copies > 0) == has_copies
