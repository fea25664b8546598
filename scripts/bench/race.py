"""Race lakesnap against its peers on the same extracts, and check that all end with the same table.

    python -m scripts.bench.race --shape uuid --rows 5000000

Prints, per strategy and contender: the first load, the mean daily run, peak memory, the table's size after the load,
what a daily run adds to it, and how many times faster lakesnap was. lakesnap is timed as a whole process. With
--repeat, contenders take turns and each figure is the median. A peer that is left out is shown with a `*` from its last
run on this workload, if there was one, and its table's checksum still has to match.

With `--store minio`, every contender reaches the store over a link of a set speed and delay. A second table shows what
crossed it, and how many times longer each run took than those bytes alone would.
"""

import argparse
import json
import os
import re
import statistics
from dataclasses import asdict, astuple, dataclass
from pathlib import Path

from scripts.bench.floor import floor_seconds
from scripts.bench.measure import (
    LINK_MB,
    MB,
    Cost,
    add_store_arguments,
    arguments,
    checksum,
    linked_store,
    require_equal,
    timed,
    timed_peer,
    timed_with_log,
    warm,
    workspace,
    write_json,
)
from scripts.bench.peers import PEERS, Job
from scripts.bench.workload import LAYOUTS, SHAPES, Workload, as_of, day_folder
from scripts.support.cluster import cluster
from scripts.support.folders import Folder
from scripts.support.link import Link, Traffic
from scripts.support.projects import SNAPSHOT, Lakesnap

CLUSTER = "cluster"
BEFORE = "before"


@dataclass(frozen=True)
class Result:
    load_s: float
    daily_s: float
    peak_mb: float
    table_mb: float
    written_mb: float
    load_up_mb: float = 0
    down_mb: float = 0
    up_mb: float = 0
    requests: float = 0
    """Like the two before it, of a daily run."""


@dataclass(frozen=True)
class Race:
    args: argparse.Namespace
    workload: Workload
    sources: list[Folder]
    bucket: Folder | None
    link: Link | None
    strategy: str

    def run(self) -> dict[str, Result]:
        args = self.args
        variants = [BEFORE] * bool(args.before) + args.tunings
        names = ["lakesnap"] * args.lakesnap + variants + [CLUSTER] * bool(args.executors) + args.peers
        rounds: dict[str, list[Result]] = {name: [] for name in names}
        checksums: dict[str, list[int]] = {}
        for name in [*rounds] * args.repeat:
            with workspace(args) as folder:
                warehouse = (self.bucket or Folder.on_disk(folder)) / "warehouse"
                rounds[name].append(self._run_days(name, self._program(name, folder), warehouse))
                if name not in checksums:
                    checksums[name] = checksum(warehouse / SNAPSHOT)
                if self.bucket:
                    warehouse.clear()
        results = {
            name: Result(*map(statistics.median, zip(*map(astuple, results), strict=True)))
            for name, results in rounds.items()
        }
        return self._with_earlier_peers(results, checksums)

    def _program(self, name: str, folder: Path) -> Lakesnap:
        lakesnap = Lakesnap(self.args.before if name == BEFORE else self.args.bin, folder)
        if name in self.args.tunings:
            lakesnap.env["LAKESNAP_TUNING"] = name
        return lakesnap

    def _run_days(self, name: str, lakesnap: Lakesnap, warehouse: Folder) -> Result:
        args, table = self.args, warehouse / SNAPSHOT
        costs: list[Cost] = []
        sizes = []
        traffic = []
        for day, source in enumerate(map(self._linked, self.sources)):
            job = Job(
                self.workload, source, self._linked(table), self.strategy, as_of(day), day == 0, args.hard_deletes
            )
            warm(self.workload.extract(day))
            if name not in PEERS:
                lakesnap.define(
                    self._linked(warehouse), f"{source.url}/", deletion_vectors=args.deletion_vectors, **job.config
                )
                limit = ["--memory-limit", args.memory_limit] if args.memory_limit else []
                command = ["snapshot", "--as-of", job.as_of.isoformat(), *limit]
                costs.append(
                    self._on_cluster(lakesnap, command, limit) if name == CLUSTER else timed(lakesnap, *command)
                )
            else:
                costs.append(timed_peer(name, job))
            traffic.append(self.link.take_traffic() if self.link else Traffic())
            sizes.append(sum(table.files().values()) / MB)
        daily_s = statistics.mean(cost.seconds for cost in costs[1:])
        peak_mb = max(cost.peak_mb or 0 for cost in costs)
        return Result(
            load_s=costs[0].seconds,
            daily_s=daily_s,
            peak_mb=peak_mb,
            table_mb=sizes[0],
            written_mb=(sizes[-1] - sizes[0]) / len(sizes[1:]),
            load_up_mb=traffic[0].up / LINK_MB,
            down_mb=statistics.mean(day.down for day in traffic[1:]) / LINK_MB,
            up_mb=statistics.mean(day.up for day in traffic[1:]) / LINK_MB,
            requests=statistics.mean(day.requests for day in traffic[1:]),
        )

    def _linked(self, folder: Folder) -> Folder:
        return folder.through(self.link.url) if self.link else folder

    def _on_cluster(self, lakesnap: Lakesnap, command: list[str], limit: list[str]) -> Cost:
        """The driver's time, and the highest peak of an executor. The executors share this machine's cores."""
        count, options = self.args.executors, self._linked(self.bucket).options if self.bucket else {}
        threads = ["--threads", str(max(1, (os.cpu_count() or 1) // count))]
        with cluster(self.args.bin, lakesnap.folder / "cluster", options, count, *threads, *limit) as started:
            cost, log = timed_with_log(lakesnap, *command, "--verbose", *started.flags)
            shuffled, peaks = sum(map(int, re.findall(r"shuffled (\d+) bytes", log))), started.peaks_mb()
        print(f"({shuffled / self.args.rows:.1f} bytes shuffled a row; peaks of {[*map(round, peaks)]} MB)")
        return Cost(cost.seconds, max(peaks))

    def _with_earlier_peers(self, results: dict[str, Result], checksums: dict[str, list[int]]) -> dict[str, Result]:
        args = self.args
        store = f"{args.store}-{args.bandwidth:g}-{args.delay:g}" if self.link else args.store
        record = self.workload.folder / f"{self.strategy}-{args.hard_deletes}-{args.days}-{store}.json"
        earlier = json.loads(record.read_text()) if record.exists() else {}
        require_equal({name: peer["checksum"] for name, peer in earlier.items()} | checksums)
        fresh = {name: {"result": asdict(results[name]), "checksum": checksums[name]} for name in args.peers}
        write_json(record, earlier | fresh)
        if len(checksums | earlier) < 2:
            print("(no second contender has checked this table)")
        return results | {f"{name}*": Result(**peer["result"]) for name, peer in earlier.items() if name not in results}


def title_of(args: argparse.Namespace, strategy: str) -> str:
    unusual = [
        args.layout != "parquet" and args.layout,
        args.churn != 0.02 and f"{args.churn:.0%} churn",
        args.hard_deletes != "invalidate" and args.hard_deletes,
        args.store != "disk" and f"{args.store} at {args.bandwidth:g} MB/s and {args.delay:g} ms",
        args.deletion_vectors and "deletion vectors",
        args.memory_limit and f"in {args.memory_limit}",
    ]
    return ", ".join([args.shape, f"{args.rows:,} rows", *filter(None, unusual), strategy])


def report(title: str, results: dict[str, Result], floor_s: float) -> None:
    width = max(12, *map(len, results))
    print(f"{title} (floor {floor_s:.2f} s)\n  {'':{width}}  load s  daily s  peak MB table MB  +MB/day")
    ours = results.get("lakesnap")
    for name, r in results.items():
        line = f"  {name:<{width}}{r.load_s:8.2f}{r.daily_s:9.2f}{r.peak_mb:9.0f}{r.table_mb:9.0f}{r.written_mb:9.1f}"
        if ours and name != "lakesnap":
            line += f"   load {r.load_s / ours.load_s:.2f}x, daily {r.daily_s / ours.daily_s:.2f}x"
        print(line, flush=True)


def report_traffic(results: dict[str, Result], extract_mb: float, bandwidth: float) -> None:
    width = max(12, *map(len, results))
    print(f"  {'':{width}} down MB    up MB requests")
    for name, r in results.items():
        print(
            f"  {name:<{width}}{r.down_mb:8.0f}{r.up_mb:9.0f}{r.requests:9.0f}"
            f"   {(r.down_mb + r.up_mb) / extract_mb:.2f}x the extract of {extract_mb:.0f} MB;"
            f" daily {r.daily_s / (r.down_mb / bandwidth):.2f}x its downloads,"
            f" load {r.load_s / (r.load_up_mb / bandwidth):.2f}x its upload",
            flush=True,
        )


def parse() -> argparse.Namespace:
    parser = arguments(__doc__, rows=1_000_000)
    parser.add_argument("--shape", choices=SHAPES, default="customers")
    parser.add_argument("--layout", choices=LAYOUTS, default="parquet")
    parser.add_argument("--churn", type=float, default=0.02, help="the share of rows that change daily; 0 for none")
    parser.add_argument("--strategies", nargs="+", choices=["timestamp", "check"], default=["timestamp", "check"])
    parser.add_argument("--hard-deletes", choices=["invalidate", "new_record"], default="invalidate")
    add_store_arguments(parser)
    parser.add_argument("--deletion-vectors", action="store_true")
    parser.add_argument("--memory-limit", help="passed to lakesnap")
    parser.add_argument("--executors", type=int, default=0, help="also run on a cluster of this many, on loopback")
    parser.add_argument("--before", type=Path, metavar="BIN", help="also time this other build of lakesnap")
    parser.add_argument(
        "--tunings", nargs="+", default=[], metavar="JSON", help="also time lakesnap under each LAKESNAP_TUNING"
    )
    parser.add_argument("--peers", nargs="*", choices=PEERS, help="default: all that can use the store, but Spark")
    parser.add_argument("--no-lakesnap", dest="lakesnap", action="store_false", help="time only the peers")
    parser.add_argument("--days", type=int, default=3, choices=range(2, 11), metavar="N", help="with the first load")
    parser.add_argument("--repeat", type=int, default=1)
    args = parser.parse_args()
    able = ["delta-merge", "spark-merge"] if args.store == "minio" else list(PEERS)
    args.peers = [peer for peer in able if peer != "spark-merge"] if args.peers is None else args.peers
    if not set(args.peers) <= set(able):
        parser.error("only delta-merge and spark-merge keep their tables in an object store")
    if "spark-merge" in args.peers and (args.hard_deletes != "invalidate" or LAYOUTS[args.layout][0] != "parquet"):
        parser.error("spark-merge takes only Parquet, and writes no tombstones")
    return args


def main() -> None:
    args = parse()
    workload = Workload(args.work, args.rows, args.shape, args.churn, args.seed, args.layout)
    sources = [Folder.on_disk(workload.extract(day)) for day in range(args.days)]
    floor_s = floor_seconds(workload.extract(1))
    races = []
    with linked_store(args) as (bucket, link):
        if bucket:
            uploads = [bucket / day_folder(day) for day in range(args.days)]
            for source, upload in zip(sources, uploads, strict=True):
                source.copy_to(upload)
            sources = uploads
        for strategy in args.strategies:
            results = Race(args, workload, sources, bucket, link, strategy).run()
            title = title_of(args, strategy)
            report(title, results, floor_s)
            if link:
                extract_mb = statistics.mean(sum(source.files().values()) for source in sources[1:]) / LINK_MB
                report_traffic(results, extract_mb, args.bandwidth)
            figures = {name: asdict(result) for name, result in results.items()}
            races.append({"title": title, "floor_s": floor_s, "results": figures})
            write_json(args.json, races)


if __name__ == "__main__":
    main()
