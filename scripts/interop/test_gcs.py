"""Extracts and a table in Google Cloud Storage, as fake-gcs-server has it."""

from collections import Counter
from pathlib import Path

import pytest

from scripts.support.gcs import fake_gcs
from scripts.support.projects import SNAPSHOT, Lakesnap
from scripts.support.samples import SHORT_LIVED_KEY, Sample, moment
from scripts.support.tables import rows


@pytest.mark.parametrize("deletion_vectors", [False, True])
def test_a_history_in_google_cloud_storage(lakesnap: Lakesnap, tmp_path: Path, deletion_vectors: bool) -> None:
    sample = Sample(days=13)
    with fake_gcs() as (gcs, bucket):
        for day, content in enumerate(sample.files()):
            gcs.upload(f"raw/{moment(day):%Y-%m-%d}/part-0.parquet", content)
        lakesnap.define(bucket, f"{bucket.url}/raw/{{as_of}}/", deletion_vectors=deletion_vectors, **sample.config)
        for day in (3, 11, 12):
            lakesnap.run("snapshot", "--as-of", moment(day).isoformat())
            assert rows(gcs.download(SNAPSHOT, tmp_path / f"day{day}")) == sample.history(day + 1)

        lakesnap.run("erase", SNAPSHOT, SHORT_LIVED_KEY)
        lakesnap.run("vacuum", SNAPSHOT, "--retain", "0s")
        lakesnap.run("verify", SNAPSHOT)
        copy = gcs.download(SNAPSHOT, tmp_path / "erased")
    assert rows(copy) == Counter(row for row in sample.history().elements() if dict(row)["id"] != SHORT_LIVED_KEY)
