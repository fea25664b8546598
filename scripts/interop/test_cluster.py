"""A scheduler and two executors, against MinIO, give what a local run gives.

The binary must have been built with `--features cluster`.
"""

import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import duckdb
import pytest
import yaml

from scripts.support.cluster import cluster
from scripts.support.projects import SNAPSHOT, Lakesnap, Tool, finish
from scripts.support.samples import Sample, moment
from scripts.support.servers import free_port
from scripts.support.tables import open_table, rows, scan

CASES = sorted((Path(__file__).parents[2] / "tests/cases").iterdir())


@pytest.fixture(scope="module")
def two(binary, bucket, tmp_path_factory):
    with cluster(binary, tmp_path_factory.mktemp("cluster"), bucket.options) as started:
        yield started


def without_times(run):
    return re.sub(r"\d+\.\d+s", "", run.stdout + run.stderr)


def leftovers(table):
    """The files that no commit has ever listed."""
    log = b"".join(table.read(name) for name in table.files() if name.endswith(".json"))
    return [name for name in table.files() if name.endswith((".parquet", ".job")) and name.encode() not in log]


def test_the_cases_give_the_same_tables_and_messages(binary, two, s3, tmp_path):
    def check(path):
        case, lake = yaml.safe_load(path.read_text()), s3 / path.stem
        here, there = (Lakesnap(binary, tmp_path / path.stem / name) for name in ("here", "there"))
        tables = [tool.define(lake / tool.folder.name, f"{lake.url}/in/", **case["config"]) for tool in (here, there)]
        for number, step in enumerate(case["runs"]):
            if case["config"].get("extract") != "changes":
                (lake / "in").clear()
            lake.write(f"in/{number}.csv", step["extract"].encode())
            command, exits = ("snapshot", "--as-of", step["as_of"]), (1 if "refused" in step else 0,)
            local, remote = here.run(*command, exits=exits), there.run(*command, *two.flags, exits=exits)
            assert without_times(remote) == without_times(local), path.stem
        assert rows(tables[1]) == rows(tables[0]), path.stem
        assert rows(tables[1]).total() == len(case["expect"].splitlines()) - 1, path.stem
        assert leftovers(tables[1]) == [], path.stem

    assert len(CASES) >= 36
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(check, CASES))


@pytest.mark.parametrize("strategy", ["timestamp", "check"])
@pytest.mark.parametrize("hard_deletes", ["ignore", "invalidate", "new_record"])
def test_a_random_series_gives_the_models_history(lakesnap, two, s3, strategy, hard_deletes):
    sample = Sample(seed=len(hard_deletes), days=8, strategy=strategy, hard_deletes=hard_deletes)
    masks = hard_deletes == "new_record"
    table = lakesnap.define(s3, sample.publish(s3 / "raw"), deletion_vectors=masks, **sample.config)
    lakesnap.run("snapshot", "--as-of", moment(1), *two.flags)
    before = table.files()
    rehearsed = lakesnap.run("backfill", "--dry-run", "--to", moment(5), *two.flags)
    assert without_times(rehearsed) == without_times(lakesnap.run("backfill", "--dry-run", "--to", moment(5)))
    assert table.files() == before
    lakesnap.run("backfill", "--to", moment(5), *two.flags)
    lakesnap.run("snapshot", *two.flags)
    assert rows(table) == sample.history()
    lakesnap.run("verify", SNAPSHOT)


def test_a_key_that_returns_is_checked_against_the_history_files(lakesnap, two, s3):
    config = {"unique_key": "id", "strategy": "timestamp", "updated_at": "u", "hard_deletes": "invalidate"}
    for day, ids in enumerate([[1, 2], [1], [1, 2]], 1):
        s3.write(f"in/2025-01-0{day}.csv", "".join(["id,u\n", *(f"{id},2024-01-01\n" for id in ids)]).encode())
    table = lakesnap.define(s3, f"{s3.url}/in/{{as_of}}.csv", **config)
    lakesnap.run("backfill", "--to", "2025-01-02", *two.flags)
    lakesnap.run("snapshot", *two.flags)
    starts = sorted(str(dict(row)["dbt_valid_from"].date()) for row in rows(table) if dict(row)["id"] == 2)
    assert starts == ["2024-01-01", "2025-01-03"]


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (["1,soon"], "which is not a time"),
        ([",2025-01-01"], "NULL key"),
        ([f"{id // 2},2025-01-01" for id in range(80_000)], "duplicate keys: 40000 keys"),
    ],
)
def test_a_refusal_reads_the_same_and_leaves_nothing(lakesnap, two, s3, lines, cause):
    s3.write("in/a.csv", "\n".join(["id,u", *lines]).encode())
    table = lakesnap.define(s3, f"{s3.url}/in/", unique_key="id", strategy="timestamp", updated_at="u")
    refusal = lakesnap.run("snapshot", *two.flags, exits=(1,)).stderr
    assert cause in refusal
    assert refusal == lakesnap.run("snapshot", exits=(1,)).stderr
    assert table.files() == {}


def test_a_vacuum_in_mid_job_makes_the_run_start_again(lakesnap, two, s3):
    sample = Sample(days=3)
    table = lakesnap.define(s3, sample.publish(s3 / "raw"), **sample.config)
    lakesnap.run("snapshot", "--as-of", moment(0))
    for executor in two.executors:
        executor.send_signal(signal.SIGSTOP)
    try:
        run = lakesnap.start("snapshot", *two.flags)
        while not any(name.endswith(".job") for name in table.files()):
            assert run.poll() is None
        assert ".job" in lakesnap.run("vacuum", "--verbose").stderr
    finally:
        for executor in two.executors:
            executor.send_signal(signal.SIGCONT)
    finish(run)
    assert rows(table) == sample.history()


def digest(table):
    snap = scan(table)  # noqa: F841
    return duckdb.sql("select count(*), sum(hash(snap)) from snap").fetchall()


@pytest.mark.parametrize("stage", [1, 2])
def test_a_killed_executor_loses_and_repeats_no_row(binary, lakesnap, s3, tmp_path, stage):
    keys = 600_000
    for day in (1, 2):
        numbers = f"select n as id, 'v' || (n % 10 = 0 and {day} = 2) as v from range({day * 100}, {keys}) t(n)"
        duckdb.sql(f"copy ({numbers}) to '{tmp_path}/day.parquet' (row_group_size 50000)")
        s3.write(f"in/2025-01-0{day}/region=eu/0.parquet", (tmp_path / "day.parquet").read_bytes())
    config = {"unique_key": "id", "strategy": "check", "check_cols": "all", "hard_deletes": "new_record"}
    local = lakesnap.define(s3 / "local", f"{s3.url}/in/{{as_of}}/", **config)
    lakesnap.run("snapshot")

    table = lakesnap.define(s3 / "remote", f"{s3.url}/in/{{as_of}}/", **config)
    with cluster(binary, tmp_path / "cluster", s3.options, executors=1) as started:
        # The victim is alone until it dies, so it certainly holds shuffled rows and is given the next stage's tasks.
        run = lakesnap.start("snapshot", "--verbose", *started.flags)
        assert any(f"finished stage {stage}" in line for line in run.stderr)
        time.sleep(0.1)
        started.executors[0].kill()
        assert not any(name.endswith(".json") for name in table.files())
        started.add_executor()
        finish(run)
    assert open_table(table).version() == 1
    assert digest(table) == digest(local)
    lakesnap.run("verify", SNAPSHOT)
    lakesnap.run("vacuum", SNAPSHOT)
    assert leftovers(table) == []


def test_a_cluster_that_cannot_work_says_why_and_commits_nothing(binary, lakesnap, s3, tmp_path):
    sample = Sample(days=1)
    table = lakesnap.define(s3, sample.publish(s3 / "raw"), **sample.config)
    nobody = ["--cluster", f"df://127.0.0.1:{free_port()}"]
    assert "cannot reach the scheduler" in lakesnap.run("snapshot", *nobody, exits=(3,)).stderr

    wrong_secret = s3.options | {"aws_secret_access_key": "not-the-secret"}
    with cluster(binary, tmp_path / "a", wrong_secret, executors=0) as started:
        assert "has no executors" in lakesnap.run("snapshot", *started.flags, exits=(3,)).stderr
        started.add_executor()
        assert "an executor cannot read" in lakesnap.run("snapshot", *started.flags, exits=(3,)).stderr

    ours = lakesnap.run("--version").stdout.split()[-1]
    theirs, other = re.sub(r"\d", "9", ours), tmp_path / "other-lakesnap"
    other.write_bytes(binary.read_bytes().replace(*(f"lakesnap release {v}".encode() for v in (ours, theirs))))
    other.chmod(0o755)
    with cluster(binary, tmp_path / "b", s3.options, executors=0) as started:
        started.add_executor(server=Tool([str(other)], tmp_path, started.server.env))
        refusal = lakesnap.run("snapshot", *started.flags, exits=(2,)).stderr
        assert f"an executor runs lakesnap release {theirs}, and the job is from lakesnap release {ours}" in refusal
    assert table.files() == {}
