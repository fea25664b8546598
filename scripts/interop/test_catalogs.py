"""Tables are registered in Glue and in Unity Catalog, and their entries follow them."""

import socket
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from decimal import Decimal

import pyarrow as pa
import pytest

from scripts.support.catalogs import CATALOGS, Catalog, Entry, Unity
from scripts.support.folders import Folder
from scripts.support.kinds import CHECK_ALL
from scripts.support.projects import Lakesnap
from scripts.support.samples import moment, parquet
from scripts.support.tables import open_table, rows

META_TYPES = {
    "dbt_scd_id": "string",
    "dbt_updated_at": "timestamp",
    "dbt_valid_from": "timestamp",
    "dbt_valid_to": "timestamp",
}


@dataclass
class Shop:
    """A project of one snapshot, in a schema that the catalog does not have yet."""

    lakesnap: Lakesnap
    lake: Folder
    catalog: Catalog
    schema: str = field(default_factory=lambda: f"s{uuid.uuid4().hex}")

    @property
    def table(self) -> Folder:
        return self.lake / self.schema / "customers"

    @property
    def entry(self) -> Entry:
        return self.catalog.entry(self.schema, "customers")

    def publish(self, day: int, **columns: object) -> None:
        self.lake.write(f"raw/{moment(day):%Y-%m-%d}.parquet", parquet(pa.table({"id": [1], **columns})))

    def snapshot(self, exits: int = 0, url: str | None = None, **keys: object) -> str:
        """Gives what the run printed, once that and all that it wrote are found to have no secret."""
        catalog, self.lakesnap.env = self.catalog.settings(url or self.catalog.url)
        relation, config = f"{self.lake.url}/raw/{{as_of}}.parquet", CHECK_ALL | {"schema": self.schema}
        snapshot = {"name": "customers", "relation": relation, "config": config, **keys}
        self.lakesnap.configure(self.lake, catalog=catalog, snapshots=[snapshot])
        done = self.lakesnap.run("snapshot", "--verbose", exits=(exits,))
        assert self.catalog.secret not in done.stdout + done.stderr
        for folder in (self.table, Folder.on_disk(self.lakesnap.folder / "target")):
            assert not [name for name in folder.files() if self.catalog.secret.encode() in folder.read(name)]
        return done.stdout + done.stderr


@pytest.fixture(scope="module", params=CATALOGS)
def catalog(request: pytest.FixtureRequest) -> Iterator[Catalog]:
    with CATALOGS[request.param]() as catalog:
        yield catalog


@pytest.fixture
def shop(lakesnap: Lakesnap, disk: Folder, catalog: Catalog) -> Shop:
    return Shop(lakesnap, disk, catalog)


def test_a_table_is_registered_as_external(shop: Shop) -> None:
    price = pa.array([Decimal("1.50")], pa.decimal128(12, 2))
    shop.publish(0, price=price, born=[moment(0).date()], tags=[["a"]], address=[{"zip": 1, "city": "York"}])
    shop.snapshot()

    types = {
        "id": "bigint",
        "price": "decimal(12,2)",
        "born": "date",
        "tags": "array<string>",
        "address": "struct<zip:bigint,city:string>",
    }
    assert shop.entry == Entry(f"file://{shop.table.url}", True, None, types | META_TYPES, {})
    for command in (["compile"], ["list", "--json"], ["ddl", "--dialect", "spark"], ["snapshot", "--json"]):
        done = shop.lakesnap.run(*command)
        assert shop.catalog.secret not in done.stdout + done.stderr


def test_an_entry_follows_new_columns_and_descriptions(shop: Shop) -> None:
    shop.publish(0, email=["a"])
    shop.snapshot(description="Who pays", columns=[{"name": "email", "description": "Where bills go"}])
    first = shop.entry
    assert (first.description, first.comments) == ("Who pays", {"email": "Where bills go"})

    shop.publish(1, email=["a"], score=[0.5])
    comments = {"email": "The payer's address", "score": "From 0 to 1"}
    columns = [{"name": name, "description": text} for name, text in comments.items()]
    shop.snapshot(description="Who buys", columns=columns)
    second = replace(first, description="Who buys", types=first.types | {"score": "double"}, comments=comments)
    assert shop.entry == second

    # With no new extract.
    shop.snapshot(description="Who orders", columns=columns)
    assert shop.entry == replace(second, description="Who orders")


def test_an_entry_that_points_elsewhere_is_never_replaced(shop: Shop) -> None:
    shop.catalog.register(shop.schema, "customers", f"file://{shop.table.url}_theirs")
    theirs = shop.entry
    shop.publish(0, email=["a"])
    for _ in range(2):
        assert "customers_theirs" in shop.snapshot(exits=1)
        assert shop.entry == theirs


def test_the_next_run_catches_up_after_the_catalog_was_down(shop: Shop) -> None:
    with socket.socket() as closed:
        # A port that is bound but does not listen refuses every connection.
        closed.bind(("127.0.0.1", 0))
        for day, columns in enumerate([{"email": ["a"]}, {"email": ["b"], "score": [0.5]}]):
            shop.publish(day, **columns)
            shop.snapshot(exits=3, url=f"http://127.0.0.1:{closed.getsockname()[1]}")
            assert rows(shop.table).total() == day + 1
            version = open_table(shop.table).version()

            shop.snapshot()
            assert shop.entry.types.keys() == {"id", *columns, *META_TYPES}
            assert open_table(shop.table).version() == version


@pytest.mark.parametrize("catalog", ["unity"], indirect=True)
def test_unity_s_grants_outlast_a_new_column(shop: Shop, catalog: Unity) -> None:
    shop.publish(0, email=["a"])
    shop.snapshot()
    path, analyst = f"permissions/table/{catalog.name}.{shop.schema}.customers", "analyst@shop.example"
    catalog.add_user(analyst)
    catalog.call("PATCH", path, {"changes": [{"principal": analyst, "add": ["SELECT"], "remove": []}]})

    shop.publish(1, email=["a"], score=[0.5])
    shop.snapshot()
    assert "score" in shop.entry.types
    assert {"principal": analyst, "privileges": ["SELECT"]} in catalog.call("GET", path)["privilege_assignments"]


@pytest.mark.parametrize("catalog", ["unity"], indirect=True)
def test_a_token_that_unity_refuses_is_not_shown(shop: Shop, catalog: Unity) -> None:
    stranger = replace(shop, catalog=Unity(catalog.url, uuid.uuid4().hex))
    stranger.publish(0, email=["a"])
    assert "401" in stranger.snapshot(exits=3)


def test_an_entry_follows_a_change_of_letter_case(shop: Shop) -> None:
    shop.publish(0, email=["a"])
    for text in ("who pays", "Who pays"):
        shop.snapshot(description=text, columns=[{"name": "email", "description": text}])
        assert (shop.entry.description, shop.entry.comments) == (text, {"email": text})
