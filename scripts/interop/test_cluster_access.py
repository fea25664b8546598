"""A cluster's ports answer only those who have its token, and run only lakesnap's jobs."""

import datetime as dt
import ipaddress
import urllib.error
import urllib.request

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from pyarrow import flight

from scripts.support.cluster import TOKEN_FILE, cluster, user_agent
from scripts.support.projects import Tool
from scripts.support.samples import Sample
from scripts.support.tables import rows

TOKEN = "only-the-cluster-knows-this"
WITH_TOKEN = {"LAKESNAP_CLUSTER_TOKEN": TOKEN}
BALLISTA_VERSION = "55.0.0"


def field(number, value):
    """A short length-delimited field of a Protocol Buffers message."""
    return bytes([number << 3 | 2, len(value)]) + value


# `ExecuteQueryParams` with DataFusion's `EmptyExec` of no columns, and with a logical plan.
PHYSICAL = field(7, field(3, field(1, b"")))
LOGICAL = field(1, b"")


def submit(started, query, token):
    headers = {"Content-Type": "application/grpc", "ballista-version": BALLISTA_VERSION}
    request = urllib.request.Request(
        f"http://{started.address}/ballista.protobuf.SchedulerGrpc/ExecuteQuery",
        data=b"\0" + len(query).to_bytes(4) + query,
        headers=headers | ({"User-Agent": user_agent(token)} if token else {}),
    )
    with urllib.request.urlopen(request, timeout=10) as reply:
        return reply.read()


def read_shuffle(address, token):
    options = [("grpc.secondary_user_agent", user_agent(token))] if token else []
    with flight.connect(f"grpc://{address}", generic_options=options) as client:
        client.do_get(flight.Ticket(b"")).read_all()


def certificates(folder):
    """The files of an authority, and of a certificate for loopback that it has signed."""
    folder.mkdir()
    ca_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    now = dt.datetime.now(dt.UTC)

    def signed(name, public_key, *extensions):
        subject, issuer = (x509.Name.from_rfc4514_string(f"CN={text}") for text in (name, "authority"))
        valid = (now - dt.timedelta(days=1), now + dt.timedelta(days=1))
        draft = x509.CertificateBuilder(issuer, subject, public_key, x509.random_serial_number(), *valid)
        draft = draft.add_extension(x509.SubjectKeyIdentifier.from_public_key(public_key), critical=False)
        draft = draft.add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key()), False)
        for extension in extensions:
            draft = draft.add_extension(extension, critical=True)
        return draft.sign(ca_key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)

    signs_certificates = x509.KeyUsage(*[False] * 5, True, *[False] * 3)
    loopback = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    as_pem = (serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    files = {
        "ca": signed("authority", ca_key.public_key(), x509.BasicConstraints(True, None), signs_certificates),
        "cert": signed("server", key.public_key(), loopback),
        "key": key.private_bytes(*as_pem),
    }
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return {f"--tls-{name}": folder / name for name in files}


@pytest.fixture(scope="module")
def guarded(binary, tmp_path_factory):
    with cluster(binary, tmp_path_factory.mktemp("cluster"), {}, 1, env=WITH_TOKEN) as started:
        yield started


def files_of(started):
    return [path for path in started.server.folder.rglob("*") if path.is_file()]


@pytest.mark.parametrize("token", [None, "another"])
def test_each_port_refuses_a_caller_without_the_token(guarded, token):
    with pytest.raises(urllib.error.HTTPError, match="401"):
        submit(guarded, PHYSICAL, token)
    with pytest.raises(flight.FlightUnauthenticatedError):
        read_shuffle(guarded.executor_addresses[0], token)
    assert files_of(guarded) == []


def test_the_token_opens_an_executor_s_port(guarded):
    with pytest.raises(flight.FlightError) as failure:
        read_shuffle(guarded.executor_addresses[0], TOKEN)
    assert not isinstance(failure.value, flight.FlightUnauthenticatedError | flight.FlightUnavailableError)


@pytest.mark.parametrize(("query", "named"), [(PHYSICAL, b"EmptyExec"), (LOGICAL, b"logical plan")])
def test_a_foreign_plan_is_refused_even_with_the_token(guarded, query, named):
    assert b"runs only lakesnap's jobs, and no " + named in submit(guarded, query, TOKEN)
    assert files_of(guarded) == []


def test_a_driver_or_executor_with_another_token_is_told_so(guarded, lakesnap, disk):
    sample = Sample(days=1)
    table = lakesnap.define(disk, sample.publish(disk / "raw"), **sample.config)
    lakesnap.env["LAKESNAP_CLUSTER_TOKEN"] = "a-guess"
    for command in (["snapshot", *guarded.flags], ["cluster", "executor", "--scheduler", guarded.address]):
        refusal = lakesnap.run(*command, "--verbose", exits=(2,)).stderr
        assert "refuses this token" in refusal
        assert "a-guess" not in refusal
    assert table.files() == {}
    lakesnap.env |= WITH_TOKEN
    lakesnap.run("snapshot", *guarded.flags)
    assert rows(table) == sample.history()


def test_the_shared_token_is_private_or_refused(binary, tmp_path):
    home = {"HOME": str(tmp_path), "LAKESNAP_CLUSTER_TOKEN": ""}
    with cluster(binary, tmp_path / "cluster", {}, 1, env=home):
        assert (tmp_path / TOKEN_FILE).stat().st_mode & 0o777 == 0o600
    (tmp_path / TOKEN_FILE).chmod(0o644)
    refusal = Tool([str(binary)], tmp_path, home).run("cluster", "scheduler", "--bind", "127.0.0.1:0", exits=(2,))
    assert "other users have access" in refusal.stderr


@pytest.mark.parametrize("role", ["scheduler", "executor"])
def test_listening_elsewhere_needs_a_token_and_tls(binary, tmp_path, role):
    command = ("cluster", role, "--bind", "0.0.0.0:0")
    without = Tool([str(binary)], tmp_path, {"LAKESNAP_CLUSTER_TOKEN": ""})
    assert "LAKESNAP_CLUSTER_TOKEN" in without.run(*command, "--no-tls", exits=(2,)).stderr
    assert "`--tls-cert` and `--tls-key`" in Tool([str(binary)], tmp_path, WITH_TOKEN).run(*command, exits=(2,)).stderr


def test_a_cluster_works_over_tls_and_only_with_its_own_authority(binary, lakesnap, disk, tmp_path):
    sample = Sample(days=3, keys=5000)
    table = lakesnap.define(disk, sample.publish(disk / "raw"), **sample.config)
    lakesnap.env |= WITH_TOKEN
    other = certificates(tmp_path / "other")["--tls-ca"]
    with cluster(binary, tmp_path / "cluster", {}, env=WITH_TOKEN, tls=certificates(tmp_path / "tls")) as started:
        plain = started.flags[:2]
        assert "--tls-ca" in lakesnap.run("snapshot", *plain, exits=(3,)).stderr
        assert "certificate" in lakesnap.run("snapshot", *plain, "--tls-ca", other, exits=(3,)).stderr
        assert table.files() == {}
        lakesnap.run("snapshot", *started.flags)
    assert rows(table) == sample.history()
