"""The kinds of trial. Each returns what happened, or `None` if its fault missed and it should not count."""

import json
import random
import signal
import time
from collections.abc import Callable

import pyarrow as pa

from scripts.soak.proxy import Fault, proxy
from scripts.soak.stage import Command, Stage
from scripts.support.projects import SNAPSHOT, Tool, finish
from scripts.support.samples import moment, parquet
from scripts.support.servers import signed_request
from scripts.support.tables import rows, scan

STORAGE_FAILED = 3
INTERRUPTED = 128 + signal.SIGINT
NETWORK_FAULTS = [fault for fault in Fault if fault is not Fault.UNCONDITIONAL]
RACES = [
    ["first run", "first run"],
    ["first run", "first backfill", "first run"],
    ["snapshot", "snapshot"],
    ["snapshot", "backfill"],
    ["snapshot", "vacuum"],
    ["snapshot", "erase"],
    ["snapshot", "rollback"],
    ["rebuild", "erase"],
    ["replay", "snapshot"],
    ["replay", "replay", "vacuum"],
    ["replay", "erase", "rollback"],
    ["erase", "rollback"],
    ["vacuum", "rollback"],
    ["snapshot", "vacuum", "erase"],
    ["backfill", "vacuum", "rollback"],
    ["snapshot", "rebuild", "vacuum"],
    ["snapshot", "erase", "rollback"],
]


def kill(stage: Stage, rng: random.Random) -> str | None:
    command, sent = stage.pick(rng), rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGINT])
    process = stage.lakesnap.start(*command.arguments)
    time.sleep(rng.uniform(0.05, 1) * stage.duration(command))
    process.send_signal(sent)
    if finish(process, exits=(0, -sent, INTERRUPTED)).returncode == 0:
        return None
    stage.recover(command, succeeded=False)
    return sent.name


def race(stage: Stage, rng: random.Random) -> str:
    commands = [stage.commands[name] for name in rng.choice(RACES)]
    rng.shuffle(commands)
    durations = list(map(stage.duration, commands))
    stage.reset(commands[0].needs_table)
    processes = []
    for command, duration in zip(commands, durations, strict=True):
        processes.append(stage.lakesnap.start(*command.arguments))
        time.sleep(rng.random() ** 2 * duration)
    names = [command.name for command in commands]
    for process in processes:
        finish(process, exits=(0,))
    stage.lakesnap.run("verify", SNAPSHOT)
    stage.finish_series(erased="erase" in names)
    return f"of {len(commands)}"


def full_disk(stage: Stage, rng: random.Random) -> str | None:
    """Writes fail past a limit on each file's size, as they do on a full disk."""
    command, blocks = stage.pick(rng), rng.randrange(20)
    limited = ["sh", "-c", f'trap "" XFSZ; ulimit -f {blocks}; exec "$@"', "sh", *stage.lakesnap.program]
    code = Tool(limited, stage.lakesnap.folder).run(*command.arguments, exits=(0, STORAGE_FAILED)).returncode
    stage.recover(command, succeeded=code == 0)
    return "exit 3" if code else None


def overwrite(stage: Stage, rng: random.Random) -> str:
    """The extract is replaced while it is read, by one of the same size and layout. No table may mix the two."""
    source, count = stage.store / "moving", 20_000

    def extract(value: int) -> bytes:
        data = pa.table({"id": range(count), "value": [value] * count, "updated_at": pa.repeat(moment(value), count)})
        return parquet(data, row_group_size=count // 20, compression="none")

    def values_stored() -> list[tuple[int, int]]:
        groups = scan(stage.table, "value").read_all().group_by("value").aggregate([([], "count_all")])
        return sorted((group["value"], group["count_all"]) for group in groups.to_pylist())

    stage.reset(with_table=False)
    stage.define(relation=f"{source.url}/part-0.parquet")
    source.write("part-0.parquet", extract(0))
    start = time.perf_counter()
    stage.lakesnap.run("snapshot", "--as-of", moment(0).isoformat())
    duration, replacement = time.perf_counter() - start, extract(2)

    source.write("part-0.parquet", extract(1))
    process = stage.lakesnap.start("snapshot", "--as-of", moment(2).isoformat())
    time.sleep(rng.random() * duration)
    source.write("part-0.parquet", replacement)
    refused, found = finish(process, exits=(0, 1)).returncode, values_stored()
    allowed = [[0]] if refused else [[0, 1], [0, 2]]
    assert found in [[(value, count) for value in values] for values in allowed], f"(value, rows) stored: {found}"

    stage.lakesnap.run("snapshot", "--as-of", moment(3).isoformat())
    assert values_stored() == sorted({*found, (2, count)})
    stage.lakesnap.run("verify", SNAPSHOT)
    return "refused" if refused else "one whole extract"


def _through_proxy(
    stage: Stage, command: Command, choose: Callable[[int], Fault | None], exits: tuple[int, ...], **options: str
) -> tuple[int, int]:
    """The command's exit code, and how many requests were failed."""
    with proxy(stage.gateway or stage.store.server, choose) as gateway:
        stage.define(None, None, gateway.url, **options)
        try:
            code = stage.lakesnap.run(*command.arguments, exits=exits).returncode
            stage.recover(command, succeeded=code == 0)
        except AssertionError as error:
            error.add_note("\n".join(["injected:", *gateway.injected[:10]]))
            raise
    return code, len(gateway.injected)


def passing_faults(stage: Stage, rng: random.Random) -> str | None:
    """Three requests fail, which retries must hide."""
    command = stage.pick(rng)
    faults = {int(rng.expovariate(1 / 25)): rng.choice(NETWORK_FAULTS) for _ in range(3)}
    _, injected = _through_proxy(stage, command, faults.get, (0,), timeout="2s")
    return f"with {injected} failed" if injected else None


def lasting_fault(stage: Stage, rng: random.Random) -> str | None:
    """Every request fails from some point on."""
    command, first, fault = stage.pick(rng), int(rng.expovariate(1 / 25)), rng.choice(NETWORK_FAULTS)
    exits = (0, STORAGE_FAILED)
    code, injected = _through_proxy(
        stage, command, lambda number: fault if number >= first else None, exits, max_retries="1", timeout="1s"
    )
    return f"exit {code}" if injected else None


def unconditional_store(stage: Stage, rng: random.Random) -> str:
    """A store that ignores conditional writes could lose a commit, so it must be refused before the first."""
    command, bucket = (
        stage.commands[rng.choice(["first run", "first backfill", "import"])],
        stage.store.path.split("/")[0],
    )
    resources = [f"arn:aws:s3:::{bucket}", f"arn:aws:s3:::{bucket}/*"]
    policy = {"Statement": [{"Effect": "Allow", "Principal": "*", "Action": "s3:*", "Resource": resources}]}
    signed_request(stage.store, "s3", "PUT", f"/{bucket}?policy=", json.dumps({"Version": "2012-10-17", **policy}))
    stage.reset(with_table=False)
    with proxy(stage.store.server, lambda _: Fault.UNCONDITIONAL) as gateway:
        stage.define(None, None, gateway.url)
        refusal = stage.lakesnap.run(*command.arguments, exits=(1, 2)).stderr
    assert "conditional" in refusal.lower(), refusal
    assert not rows(stage.table)
    stage.recover(command, succeeded=False)
    return "refused"
