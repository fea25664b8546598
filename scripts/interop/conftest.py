"""`LAKESNAP_BIN` names the binary under test."""

import os
import uuid
from collections.abc import Iterator
from pathlib import Path

import pytest

from scripts.support.folders import Folder
from scripts.support.projects import Lakesnap
from scripts.support.servers import minio


@pytest.fixture(scope="session")
def binary() -> Path:
    return Path(os.environ.get("LAKESNAP_BIN", Path(__file__).parents[2] / "target/debug/lakesnap"))


@pytest.fixture
def lakesnap(binary: Path, tmp_path: Path) -> Lakesnap:
    return Lakesnap(binary, tmp_path / "project")


@pytest.fixture(scope="session")
def bucket() -> Iterator[Folder]:
    with minio() as bucket:
        yield bucket


@pytest.fixture
def s3(bucket: Folder) -> Folder:
    return bucket / uuid.uuid4().hex


@pytest.fixture
def disk(tmp_path: Path) -> Folder:
    return Folder.on_disk(tmp_path / "lake")


@pytest.fixture(params=["disk", "s3"])
def store(request: pytest.FixtureRequest) -> Folder:
    folder: Folder = request.getfixturevalue(request.param)
    return folder
