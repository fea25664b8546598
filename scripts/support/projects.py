"""Project folders, and the two tools that run them: lakesnap and dbt."""

import datetime as dt
import json
import os
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from scripts.support.folders import Folder
from scripts.support.servers import tool

SNAPSHOT = "snap"
"""The name of the snapshot in a project that has only one."""

HANG_SECONDS = 600


def write_files(folder: Path, files: Mapping[str, object]) -> None:
    """Writes text as it is, and anything else as YAML."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else yaml.safe_dump(content, sort_keys=False))


def strategy_config(strategy: str) -> dict[str, str]:
    rule = {"updated_at": "updated_at"} if strategy == "timestamp" else {"check_cols": "all"}
    return {"strategy": strategy, **rule}


@dataclass
class Tool:
    """A program, and the project folder that it runs in."""

    program: list[str]
    folder: Path
    env: dict[str, str] = field(default_factory=dict)

    def start(self, *arguments: object) -> subprocess.Popen[str]:
        return subprocess.Popen(
            [*self.program, *map(str, arguments)],
            cwd=self.folder,
            env=os.environ | self.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, *arguments: object, exits: tuple[int, ...] = (0,)) -> subprocess.CompletedProcess[str]:
        return finish(self.start(*arguments), exits)

    def artifact(self, name: str) -> Any:
        return json.loads((self.folder / "target" / name).read_text())


def finish(process: subprocess.Popen[str], exits: tuple[int, ...] = (0,)) -> subprocess.CompletedProcess[str]:
    """Waits for a process, which must end with one of the exit codes."""
    try:
        stdout, stderr = process.communicate(timeout=HANG_SECONDS)
    finally:
        process.kill()
    if process.returncode not in exits:
        raise AssertionError(f"{process.args!r} exited {process.returncode}, not {exits}:\n{stdout}{stderr}")
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


class Lakesnap(Tool):
    def __init__(self, binary: Path, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        super().__init__([str(binary.resolve())], folder)

    def configure(self, warehouse: Folder, **project: object) -> None:
        options = {"storage_options": warehouse.options} if warehouse.options else {}
        write_files(self.folder, {"snapshots.yml": {"warehouse": warehouse.url, **options, **project}})

    def define(self, warehouse: Folder, relation: str, **config: object) -> Folder:
        """Makes this a project of one snapshot, and returns where its table will be."""
        self.configure(warehouse, snapshots=[{"name": SNAPSHOT, "relation": relation, "config": config}])
        return warehouse / SNAPSHOT


class Dbt(Tool):
    """dbt on DuckDB's own storage, in UTC."""

    def __init__(self, folder: Path) -> None:
        flags = {"DBT_SEND_ANONYMOUS_USAGE_STATS": "false", "DBT_VERSION_CHECK": "false", "DBT_PROFILES_DIR": "."}
        super().__init__([tool("dbt")], folder, {"TZ": "UTC", **flags})
        self.database = folder / "db.duckdb"
        output = {"type": "duckdb", "path": str(self.database)}
        profiles = {"shop": {"target": "dev", "outputs": {"dev": output}}}
        write_files(folder, {"dbt_project.yml": {"name": "shop", "profile": "shop"}, "profiles.yml": profiles})

    def set_clock(self, now: dt.datetime) -> None:
        macro = f"{{% macro duckdb__snapshot_get_time() %}}timestamp '{now}'{{% endmacro %}}"
        write_files(self.folder, {"macros/clock.sql": macro})
