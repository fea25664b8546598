"""Each way of naming an account, against real servers on loopback; and no secret ever shows."""

import socket
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import parse_qs

import pytest

from scripts.support.folders import Folder
from scripts.support.projects import SNAPSHOT, Lakesnap, write_files
from scripts.support.samples import Sample
from scripts.support.servers import azurite, http_server, minio, signed_request
from scripts.support.tables import rows

SAMPLE = Sample(days=3)
WRONG_KEYS = {"AWS_ACCESS_KEY_ID": "someone-else", "AWS_SECRET_ACCESS_KEY": "not-this-secret"}


def assert_works(lakesnap: Lakesnap, store: Folder, options: dict[str, str]) -> None:
    """With these as the project's only storage options."""
    lakesnap.define(Folder(store.url, options), SAMPLE.publish(store / "raw"), **SAMPLE.config)
    lakesnap.run("snapshot")
    lakesnap.run("vacuum", SNAPSHOT, "--retain", "0s")
    lakesnap.run("verify", SNAPSHOT)
    assert rows(store / SNAPSHOT) == SAMPLE.history()


def test_azure(lakesnap: Lakesnap) -> None:
    with azurite() as container:
        assert_works(lakesnap, container / "by-options", container.options)
        lakesnap.env = container.variables
        assert_works(lakesnap, container / "by-variables", {})


def test_aws_variables(lakesnap: Lakesnap, s3: Folder) -> None:
    lakesnap.env = s3.variables
    del lakesnap.env["AWS_ALLOW_HTTP"]
    assert_works(lakesnap, s3, {})
    (lakesnap.folder / "snapshots.yml").unlink()
    lakesnap.run("verify", (s3 / SNAPSHOT).url)


@pytest.mark.parametrize("named_by", ["variable", "option"])
def test_aws_profile(lakesnap: Lakesnap, s3: Folder, tmp_path: Path, named_by: str) -> None:
    keys = "".join(f"{name} = {s3.options[name]}\n" for name in ("aws_access_key_id", "aws_secret_access_key"))
    config = f"[profile lake]\nregion = us-east-1\nendpoint_url = {s3.options['aws_endpoint_url']}\n"
    write_files(tmp_path, {"credentials": f"[lake]\n{keys}", "config": config})
    lakesnap.env = {"AWS_SHARED_CREDENTIALS_FILE": f"{tmp_path}/credentials", "AWS_CONFIG_FILE": f"{tmp_path}/config"}
    if named_by == "variable":
        lakesnap.env["AWS_PROFILE"] = "lake"
        assert_works(lakesnap, s3, {})
    else:
        lakesnap.env |= WRONG_KEYS
        assert_works(lakesnap, s3, {"profile": "lake"})


def test_aws_web_identity(lakesnap: Lakesnap, s3: Folder, tmp_path: Path) -> None:
    """A stand-in for STS trades the token for temporary keys that MinIO has issued."""
    issued = signed_request(s3, "sts", "POST", "/", "Action=AssumeRole&Version=2011-06-15")
    reply = issued.replace(b"AssumeRoleRes", b"AssumeRoleWithWebIdentityRes")
    tokens = set()

    class Sts(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            tokens.update(parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["WebIdentityToken"])
            self.send_response_only(200)
            self.send_header("Content-Length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

    write_files(tmp_path, {"token": "token-of-the-pod"})
    with http_server(Sts) as sts:
        lakesnap.env = {
            "AWS_WEB_IDENTITY_TOKEN_FILE": f"{tmp_path}/token",
            "AWS_ROLE_ARN": "arn:aws:iam::123456789012:role/snapshots",
            "AWS_REGION": "us-east-1",
            "AWS_ENDPOINT_URL_STS": sts,
            "AWS_ENDPOINT_URL_S3": s3.options["aws_endpoint_url"],
        }
        assert_works(lakesnap, s3, {})
    assert tokens == {"token-of-the-pod"}


def test_a_source_in_another_account(lakesnap: Lakesnap, s3: Folder) -> None:
    with minio() as other:
        external = {"location": SAMPLE.publish(other / "raw")}
        source = {"name": "shop", "storage_options": other.options, "tables": [{"name": "t", "external": external}]}
        snapshot = {"name": SNAPSHOT, "relation": "source('shop', 't')", "config": SAMPLE.config}
        lakesnap.configure(s3, sources=[source], snapshots=[snapshot])
        lakesnap.env = WRONG_KEYS | {"AWS_SESSION_TOKEN": "not-this-token"}
        lakesnap.run("snapshot")
    assert rows(s3 / SNAPSHOT) == SAMPLE.history()


@pytest.mark.parametrize("flags", [[], ["--json", "--verbose"]])
@pytest.mark.parametrize(
    "situation", ["variables", "options", "wrong-key", "no-bucket", "no-server", "in-url", "in-endpoint", "misspelt"]
)
def test_no_secret_shows(lakesnap: Lakesnap, s3: Folder, situation: str, flags: list[str]) -> None:
    user, password = s3.options["aws_access_key_id"], s3.options["aws_secret_access_key"]
    warehouse, relation = s3 / "warehouse", SAMPLE.publish(s3 / "raw")
    options = s3.options | {"max_retries": "0"}
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        nowhere = f"127.0.0.1:{deaf.getsockname()[1]}"
        match situation:
            case "variables":
                lakesnap.env, options = s3.variables, {}
            case "wrong-key":
                options |= {"aws_secret_access_key": f"{password}x", "aws_session_token": f"token-{password}"}
            case "no-bucket":
                warehouse = Folder("s3://absent")
            case "no-server":
                options["aws_endpoint_url"] = f"http://{nowhere}"
            case "in-url":
                relation = f"s3://{user}:{password}@lake/raw/?X-Amz-Signature={password}"
            case "in-endpoint":
                options["aws_endpoint_url"] = f"http://{user}:{password}@{nowhere}"
            case "misspelt":
                options["aws_secret_acess_key"] = password
        lakesnap.define(Folder(warehouse.url, options), relation, **SAMPLE.config)
        works = situation in ("variables", "options")
        runs = [lakesnap.run("snapshot", *flags, exits=(0,) if works else (1, 2, 3))]
        for command in (["build"], ["list"], ["compile"], ["log", SNAPSHOT], ["verify", SNAPSHOT], ["report"]):
            runs.append(lakesnap.run(*command, *flags, exits=(0,) if works else (0, 1, 2, 3)))

    (lakesnap.folder / "snapshots.yml").unlink()
    written = {str(run.args): (run.stdout + run.stderr).encode() for run in runs}
    for folder in (Folder.on_disk(lakesnap.folder), s3 / "warehouse"):
        written |= {name: folder.read(name) for name in folder.files()}
    assert [name for name, content in written.items() if password.encode() in content or user.encode() in content] == []
