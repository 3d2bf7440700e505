import json
import signal
import socket
import subprocess
import sys
import threading

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from farm.peers import HOST, RawPeer, hangs_up, ours, states, status_of, tracker_thread, until, unused_port
from support import cli_json, run_cli
from tunefarm.farm import wire
from tunefarm.farm.client import TrackerClient, TrackerError
from tunefarm.farm.tracker.leases import Policy

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "k", "server:k", HOST]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["key", "addr", "tunefarm"]), inner)
    ),
    max_leaves=6,
)


def test_offer_grant_and_summary(port, connect):
    device, client = connect(port).offer("a:b", 7001), connect(port)
    assert device.ask(7) == ["a:b:0"]
    summary = client.ask(6)[1]
    assert summary["queue_info"] == {"a:b": {"free": 1, "pending": 0}}
    assert summary["server_info"] == [{"key": "server:a:b", "addr": [HOST, 7001]}]
    assert client.ask(4, "a:b", "", 1) == [0, [HOST, 7001, "a:b:0"]]
    client.close()
    assert device.ask(7) == []
    assert states(port) == ["busy"]
    assert (device.ask(1), device.ask(2, "guess")) == (0, -1)
    device.close()
    until(lambda: not status_of(port).queues)
    assert connect(port).ask(6)[1]["queue_info"] == {"a:b": {"free": 0, "pending": 0}}


def test_the_quirks_of_the_cpp_and_android_servers(port, connect):
    device, matchkey = connect(port), "pixel/é:0.5"
    device.send(5, {"key": "server:pixel/é", "addr": [None, "7001"]})
    assert device.receive_raw() == b"0"
    for _ in range(2):
        assert device.ask(3, "pixel/é", [7001, matchkey], None) == 0
    device.send(7)
    assert matchkey.encode() in device.receive_raw()
    assert states(port) == ["free"]


def test_a_proxy_offers_several_devices_and_an_old_server_gives_no_address(port, connect):
    proxy, client = connect(port), connect(port)
    assert proxy.ask(5, {"key": "server:proxy"}) == 0
    for token in "12":
        assert proxy.ask(3, "web", [7001, f"web:{token}"]) == 0
    assert [client.ask(4, "web", "", 1)[1][2] for _ in range(2)] == ["web:1", "web:2"]


def test_a_client_that_left_is_not_granted_a_device(port, connect):
    gone, patient = connect(port), connect(port)
    gone.send(4, "k", "", 9)
    patient.send(4, "k", "", 1)
    gone.close()
    until(lambda: patient.ask(6)[1]["queue_info"]["k"]["pending"] == 1)
    connect(port).offer("k", 7001)
    assert patient.receive()[0] == 0


def test_waiting_ends_at_its_deadline_or_on_request(port):
    with TrackerClient(HOST, port) as client:
        assert client.lease("k", wait_seconds=0.1) is None
        assert client.lease("k", wait_seconds=1000, cancelled=lambda: True) is None
        until(lambda: not client.status().queues)


@settings(max_examples=200, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    messages=st.lists(st.tuples(st.sampled_from(list(wire.Code)), JSON, JSON, JSON), max_size=4),
    tail=st.binary(max_size=12),
)
def test_garbage_never_stops_the_tracker(port, caplog, messages, tail):
    peer = RawPeer(port)
    bodies = [json.dumps(message).encode() for message in messages]
    peer.socket.sendall(b"".join(wire.INT32.pack(len(body)) + body for body in bodies) + tail)
    status_of(port)
    peer.close()
    until(lambda: not status_of(port).queues)
    assert not [record for record in caplog.records if record.name == "asyncio"]


@pytest.mark.parametrize(
    "data",
    [
        b"GET / HTTP/1.1\r\n\r\n",
        wire.TRACKER_MAGIC + wire.INT32.pack(1 << 30),
        wire.TRACKER_MAGIC + wire.INT32.pack(-1),
        wire.TRACKER_MAGIC + wire.INT32.pack(60_000) + b"[" * 60_000,
        wire.TRACKER_MAGIC + wire.frame([5, {"key": "server:k", "padding": "x" * 5000}]),
        wire.TRACKER_MAGIC + wire.frame([4, "k", "", 1]) * 1025,
        b"",
        wire.TRACKER_MAGIC + wire.frame([1])[:-1],
    ],
    ids=["http", "huge", "negative", "nested", "record", "requests", "silent", "truncated"],
)
def test_a_peer_past_a_limit_is_dropped(port, monkeypatch, data):
    monkeypatch.setattr(wire, "HANDSHAKE_SECONDS", 0.2)
    with socket.create_connection((HOST, port), 10) as connection:
        connection.sendall(data)
        assert hangs_up(connection)
    assert not status_of(port).queues


def test_connections_are_limited(connect):
    with tracker_thread(max_connections=1) as (port, _):
        first = connect(port)
        with socket.create_connection((HOST, port), 10) as second:
            assert hangs_up(second)
        assert first.ask(1) == 0


def test_a_frozen_idle_device_is_set_aside_until_it_speaks(connect):
    with tracker_thread(policy=Policy(silence_seconds=1.5)) as (port, _):
        device = connect(port).offer("k", 7001)
        device.ask(7)
        until(lambda: states(port) == ["set_aside"])
        client = connect(port)
        client.send(4, "k", "", 1)
        assert status_of(port).failures[0].reason == "it went silent"
        device.ask(7)
        assert client.receive()[0] == 0


def test_a_failing_device_is_set_aside_probed_and_readmitted(connect):
    with (
        tracker_thread(policy=Policy(first_rest_seconds=0.1)) as (port, _),
        socket.create_server((HOST, 0)) as board,
        TrackerClient(HOST, port) as client,
    ):
        board.settimeout(10)
        connect(port).offer("k", board.getsockname()[1])
        for _ in range(3):
            client.report(client.status().devices[0].address, failure="lost")
        for answer in (b"junk", wire.WRONG_KEY):
            probe, _ = board.accept()
            with probe:
                assert states(port) == ["set_aside"]
                assert probe.recv(4096).startswith(wire.DEVICE_MAGIC)
                probe.sendall(answer)
        assert client.lease("k", wait_seconds=10).matchkey == "k:0"


def test_the_client_names_what_is_wrong_with_the_tracker():
    with pytest.raises(TrackerError, match="nothing is listening"):
        status_of(unused_port())
    with socket.create_server((HOST, 0)) as other:
        client = TrackerClient(HOST, other.getsockname()[1], timeout=0.2)
        with pytest.raises(TrackerError, match="did not answer in time"):
            client.status()
        other.accept()[0].close()

        def answer():
            with other.accept()[0] as connection:
                connection.recv(4)
                connection.sendall(b"SSH-2.0")

        thread = threading.Thread(target=answer)
        thread.start()
        with pytest.raises(TrackerError, match="not a tracker"):
            TrackerClient(HOST, other.getsockname()[1]).status()
        thread.join()


def test_the_commands(connect):
    with socket.create_server((HOST, 0)) as taken:
        first = taken.getsockname()[1]
        assert "in use" in run_cli("tracker", "--port", first, expect=1).stderr
        with ours("tracker", "--port", first, "--port-end", first + 50, stderr=subprocess.PIPE) as tracker:
            port = tracker.ready["port"]
            connect(port).offer("[red]\x1b[2J", 7001)
            farm = cli_json("status", "--tracker", f"{HOST}:{port}")
            assert [(device["key"], device["state"]) for device in farm["devices"]] == [
                ("[red]\x1b[2J", "free")
            ]
            assert farm["queues"] == {"[red]\x1b[2J": {"total": 1, "free": 1, "pending": 0}}
            assert "[red]\\x1b[2J" in run_cli("status", "--tracker", f"{HOST}:{port}").stdout
            tracker.send_signal(signal.SIGTERM)
            log = [json.loads(line)["event"] for line in tracker.stderr]
            assert tracker.wait() == 0
    assert log == ["tracker_started", "device_joined", "tracker_stopping", "device_left"]


def test_listening_beyond_loopback_must_be_asked_for():
    assert "--insecure" in run_cli("tracker", "--host", "0.0.0.0", expect=2, timeout=30).stderr


def test_the_tracker_imports_nothing_heavy():
    script = (
        "import sys, tunefarm.farm.tracker.service, tunefarm.farm.tracker.web, tunefarm.farm.client; "
        "print({'tvm', 'tvm_ffi', 'xgboost', 'numpy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
