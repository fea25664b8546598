"""A local Spark session that listens on loopback only."""

from collections.abc import Mapping
from typing import Any

from pyspark.sql import SparkSession


def builder(scratch: str, settings: Mapping[str, str]) -> Any:
    defaults = {
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.sql.warehouse.dir": scratch,
        "spark.sql.session.timeZone": "UTC",
    }
    return SparkSession.builder.master("local[*]").config(map={**defaults, **settings})
