"""Glue, as moto has it, and Unity Catalog's open-source server, on loopback and behind one interface."""

import json
import secrets
import socket
import subprocess
import tempfile
import urllib.request
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import boto3

from scripts.support.installs import QUICK_JVM, installed
from scripts.support.projects import write_files
from scripts.support.servers import free_port, serving, tool

UNITY_LAUNCHER = Path(__file__).parents[1] / "interop/unity/Serve.java"
ADMIN_TOKEN_COMMAND = "io.unitycatalog.server.security.AdminTokenCommand"


@dataclass(frozen=True)
class Entry:
    location: str
    is_external_delta: bool
    description: str | None
    types: dict[str, str]
    comments: dict[str, str]


class Catalog(ABC):
    url: str
    secret: str

    @abstractmethod
    def settings(self, url: str) -> tuple[dict[str, str], dict[str, str]]:
        """The project's `catalog` and the variables with which lakesnap looks for it at a URL."""

    @abstractmethod
    def entry(self, schema: str, name: str) -> Entry: ...

    @abstractmethod
    def register(self, schema: str, name: str, location: str) -> None:
        """Makes a schema, with somebody else's table in it."""


class Glue(Catalog):
    def __init__(self, url: str) -> None:
        self.url, self.secret = url, secrets.token_hex(16)
        self.client = boto3.client(
            "glue", "us-east-1", endpoint_url=url, aws_access_key_id="lakesnap", aws_secret_access_key=self.secret
        )

    def settings(self, url: str) -> tuple[dict[str, str], dict[str, str]]:
        keys = {"AWS_ACCESS_KEY_ID": "lakesnap", "AWS_SECRET_ACCESS_KEY": self.secret}
        return {"type": "glue"}, {"AWS_ENDPOINT_URL_GLUE": url, "AWS_REGION": "us-east-1", **keys}

    def entry(self, schema: str, name: str) -> Entry:
        table = self.client.get_table(DatabaseName=schema, Name=name)["Table"]
        columns = table["StorageDescriptor"]["Columns"]
        return Entry(
            table["StorageDescriptor"]["Location"],
            (table["TableType"], table["Parameters"]["table_type"]) == ("EXTERNAL_TABLE", "delta"),
            table.get("Description"),
            {column["Name"]: column["Type"] for column in columns},
            {column["Name"]: column["Comment"] for column in columns if column.get("Comment")},
        )

    def register(self, schema: str, name: str, location: str) -> None:
        storage = {"Location": location, "Columns": [{"Name": "theirs", "Type": "int"}]}
        kind = {"TableType": "EXTERNAL_TABLE", "Parameters": {"table_type": "delta"}}
        self.client.create_database(DatabaseInput={"Name": schema})
        self.client.create_table(DatabaseName=schema, TableInput={"Name": name, "StorageDescriptor": storage, **kind})


@contextmanager
def glue() -> Iterator[Glue]:
    port = free_port()
    command = [tool("moto_server"), "--host", "127.0.0.1", "--port", str(port)]
    with serving(command, lambda: socket.create_connection(("127.0.0.1", port)).close()):
        yield Glue(f"http://127.0.0.1:{port}")


class Unity(Catalog):
    name = "lake"

    def __init__(self, url: str, token: str) -> None:
        self.url, self.secret = url, token

    def call(self, method: str, path: str, body: object = None, api: str = "2.1/unity-catalog") -> Any:
        headers = {"Authorization": f"Bearer {self.secret}", "Content-Type": "application/json"}
        content = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"{self.url}/api/{api}/{path}", content, headers, method=method)
        with urllib.request.urlopen(request, timeout=60) as reply:
            return json.load(reply)

    def add_user(self, email: str) -> None:
        user = {"displayName": email, "emails": [{"value": email, "primary": True}]}
        self.call("POST", "scim2/Users", user, api="1.0/unity-control")

    def settings(self, url: str) -> tuple[dict[str, str], dict[str, str]]:
        return {"type": "unity", "url": url, "catalog": self.name, "token": self.secret}, {}

    def entry(self, schema: str, name: str) -> Entry:
        table = self.call("GET", f"tables/{self.name}.{schema}.{name}")
        return Entry(
            table["storage_location"],
            (table["table_type"], table["data_source_format"]) == ("EXTERNAL", "DELTA"),
            table.get("comment"),
            {column["name"]: column["type_text"] for column in table["columns"]},
            {column["name"]: column["comment"] for column in table["columns"] if column.get("comment")},
        )

    def register(self, schema: str, name: str, location: str) -> None:
        field = json.dumps({"name": "theirs", "type": "integer", "nullable": True, "metadata": {}})
        column = {"name": "theirs", "position": 0, "type_name": "INT", "type_text": "int", "type_json": field}
        names = {"catalog_name": self.name, "schema_name": schema, "name": name}
        kind = {"table_type": "EXTERNAL", "data_source_format": "DELTA"}
        self.call("POST", "schemas", {"catalog_name": self.name, "name": schema})
        self.call("POST", "tables", {**names, **kind, "storage_location": location, "columns": [column]})


@contextmanager
def unity() -> Iterator[Unity]:
    """It takes no call without its token."""
    port = free_port()
    with tempfile.TemporaryDirectory(prefix="lakesnap-unity-") as folder:
        settings = "server.env=test\nserver.authorization=enable\n"
        write_files(Path(folder), {"etc/conf/server.properties": settings})
        java = [tool("java"), *QUICK_JVM, "-cp", installed("unity.classpath").read_text()]
        command = [*java, str(UNITY_LAUNCHER), str(port), f"{folder}/etc/conf"]
        with serving(command, lambda: socket.create_connection(("127.0.0.1", port)).close()):
            token = subprocess.check_output([*java, ADMIN_TOKEN_COMMAND], cwd=folder, text=True).split()[-1]
            catalog = Unity(f"http://127.0.0.1:{port}", token)
            catalog.call("POST", "catalogs", {"name": catalog.name})
            yield catalog


CATALOGS = {"glue": glue, "unity": unity}
