"""What `.ci/run` installs outside the PATH, and how to start the Java programs among it."""

import os
from pathlib import Path

QUICK_JVM = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]
"""No query here runs long enough to repay the optimizing compiler."""


def installed(pattern: str) -> Path:
    """A file that `.ci/run` keeps off the PATH, where Trino's Java and an older DuckDB would hide the usual ones."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lakesnap-ci")
    for path in folder.glob(pattern):
        return path
    raise FileNotFoundError(f"`{pattern}` is not in {folder}; .ci/run shows how to install it")
