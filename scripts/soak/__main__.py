"""Run every writing command under kills, races and failing storage, on disk, MinIO and Azurite.

    python -m scripts.soak --bin target/release/lakesnap --kills 500 --races 200

After each fault the table must be wholly old or wholly new and pass `verify`, and running again must give the history
that a naive model predicts, as read by deltalake. With no counts given, a few trials of every
kind run. A seed fixes the data, the commands and the delays; where in a process a delay ends still depends on the
machine.

Three stores hold large files: `minio-copies` and `azurite-copies` make ranged copies of them, and `azurite` does not.
"""

import argparse
import random
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from scripts.soak import trials
from scripts.soak.proxy import proxy
from scripts.soak.stage import Stage, Store
from scripts.support.folders import Folder
from scripts.support.servers import azurite, minio

TRIALS_PER_STAGE = 20
MOST_FAILURES = 5
REMOTE_STORES = ("minio", "minio-copies", "azurite-copies", "azurite")
STORES = ("disk", *REMOTE_STORES)


@dataclass(frozen=True)
class Kind:
    flag: str
    trial: Callable[[Stage, random.Random], str | None]
    default_count: int
    stores: tuple[str, ...] = STORES


KINDS = [
    Kind("kills", trials.kill, 40),
    Kind("races", trials.race, 30),
    Kind("full-disks", trials.full_disk, 10, ("disk",)),
    Kind("overwrites", trials.overwrite, 6, ("disk", "minio")),
    Kind("passing-faults", trials.passing_faults, 12, REMOTE_STORES),
    Kind("lasting-faults", trials.lasting_fault, 8, REMOTE_STORES),
    Kind("unconditional-stores", trials.unconditional_store, 1, ("minio",)),
]


def soak(kind: Kind, count: int, args: argparse.Namespace, stores: dict[str, Store], projects: Path) -> Counter[str]:
    """Runs trials until `count` of them have met their fault. The stores take turns."""
    outcomes: Counter[str] = Counter()
    usable = [store for store in kind.stores if store in args.stores]
    if not usable:
        return outcomes
    per_stage, number = min(TRIALS_PER_STAGE, -(-count // len(usable))), 0
    while outcomes.total() < count and outcomes["FAILED"] < MOST_FAILURES:
        assert number < 10 * count + 20, f"the {kind.flag} keep missing"
        name = f"{kind.flag}-{args.seed}-{number}"
        rng = random.Random(name)
        if number % per_stage == 0:
            store = usable[number // per_stage % len(usable)]
            stage = Stage.create(args.bin, rng, stores[store], name, projects)
        try:
            if outcome := kind.trial(stage, rng):
                outcomes[f"{outcome} on {store}"] += 1
        except KeyboardInterrupt:
            sys.exit(f"interrupted in the {kind.flag}, after {dict(outcomes)}")
        except Exception:
            outcomes["FAILED"] += 1
            print(f"{name} failed with {stage}\n{traceback.format_exc()}", file=sys.stderr)
        number += 1
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--bin", type=Path, default=Path("target/debug/lakesnap"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--stores", nargs="+", choices=STORES, default=STORES)
    for kind in KINDS:
        parser.add_argument(f"--{kind.flag}", dest=kind.flag, type=int, metavar="N")
    args = parser.parse_args()
    counts = {kind: getattr(args, kind.flag) for kind in KINDS if getattr(args, kind.flag)}

    failures = 0
    with (
        tempfile.TemporaryDirectory(prefix="lakesnap-soak-") as folder,
        minio() as bucket,
        proxy(bucket.server, lambda _: None) as counter,
        azurite() as container,
        proxy(container.server, lambda _: None) as copier,
        proxy(container.server, lambda _: None, refuses_copies=True) as refuser,
    ):
        stores = {
            "disk": Store(Folder(folder) / "lake"),
            "minio": Store(bucket),
            "minio-copies": Store(bucket, counter.url, has_large_files=True),
            "azurite-copies": Store(container, copier.url, has_large_files=True),
            "azurite": Store(container, refuser.url, has_large_files=True),
        }
        for kind, count in (counts or {kind: kind.default_count for kind in KINDS}).items():
            start = time.perf_counter()
            outcomes = soak(kind, count, args, stores, Path(folder, "projects"))
            failures += outcomes["FAILED"]
            details = ", ".join(f"{times} {outcome}" for outcome, times in sorted(outcomes.items()))
            print(f"{outcomes.total()} {kind.flag} in {time.perf_counter() - start:.0f} s: {details}", flush=True)
    copies = {"minio-copies": counter.copies, "azurite-copies": copier.copies}
    print(f"ranged copies: {copies}")
    if not counts and not all(count for store, count in copies.items() if store in args.stores):
        sys.exit("a store that makes ranged copies was asked for none")
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
