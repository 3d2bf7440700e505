import socket
import ssl
import stat
import urllib.request

import pytest

from farm.peers import HOST, status_of, tracker_thread
from support import cli_json, run_cli
from tunefarm.farm import wire
from tunefarm.farm.client import TrackerError
from tunefarm.farm.tls import client_context, explain
from tunefarm.support.errors import InputError


def outsider(certificates, identity):
    """Trusts our farm, so that any refusal is the server's."""
    context = ssl.create_default_context(cafile=certificates / "ours/client/ca.pem")
    if identity:
        context.load_cert_chain(certificates / identity / "cert.pem", certificates / identity / "key.pem")
    return context


@pytest.fixture(scope="module")
def ports(certificates):
    with tracker_thread(tls=certificates / "ours/tracker") as ports:
        yield ports


def fetch(port, context):
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    )
    return opener.open(f"https://{HOST}:{port}/healthz", timeout=10).read()


def test_a_member_is_admitted(ports, certificates):
    assert status_of(ports[0], certificates / "ours/client").devices == []
    assert fetch(ports[1], outsider(certificates, "ours/client")) == b"ok\n"


@pytest.mark.parametrize("identity", [None, "theirs/client"])
def test_a_peer_with_no_certificate_or_another_farms_is_refused(ports, certificates, identity):
    context = outsider(certificates, identity)
    with context.wrap_socket(socket.create_connection((HOST, ports[0]), 10), server_hostname=HOST) as peer:
        try:
            peer.sendall(wire.TRACKER_MAGIC)
            answer = peer.recv(4)
        except (ssl.SSLError, ConnectionError):
            answer = b""
    assert answer == b""
    with pytest.raises(OSError):
        fetch(ports[1], context)


def test_each_mismatch_is_explained(ports, port, certificates):
    with pytest.raises(TrackerError, match="--tls"):
        status_of(ports[0])
    with pytest.raises(TrackerError, match="certificate was not accepted"):
        status_of(ports[0], certificates / "theirs/client")
    with pytest.raises(TrackerError, match="may not use TLS"):
        status_of(port, certificates / "ours/client")
    with pytest.raises(InputError, match=r"Name one of: .*ours/client"):
        client_context(certificates / "ours")


@pytest.mark.parametrize("error", [ssl.SSLEOFError, ssl.SSLZeroReturnError])
def test_a_hang_up_is_explained_however_python_reports_it(error):
    assert "may not use TLS" in explain(error(), tls=True)


def test_the_command_adds_members_and_overwrites_nothing(tmp_path):
    assert list(cli_json("certs", tmp_path, "--host", "farm.lab")["members"]) == [
        "tracker",
        "device",
        "client",
    ]
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("*/*")} == {0o600}
    assert "exists" in run_cli("certs", tmp_path, expect=2).stderr
    assert "cannot name a member" in run_cli("certs", tmp_path, "--member", "../x", expect=2).stderr
    run_cli("certs", tmp_path, "--member", "laptop")
    with tracker_thread(tls=tmp_path / "tracker") as (port, _):
        assert status_of(port, tmp_path / "laptop").queues == {}


def test_a_folder_that_this_user_may_not_read_is_named(tmp_path, monkeypatch):
    def refuse(path):  # Real permissions would not stop root.
        raise PermissionError(13, "Permission denied", path)

    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"may not read .*ca\.pem"):
        patch.setattr("os.stat", refuse)
        client_context(tmp_path)
