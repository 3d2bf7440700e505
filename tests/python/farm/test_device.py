"""Our device server and tracker, used by stock clients and by clients that misbehave."""

import os
import socket
import struct
import subprocess
import sys
import textwrap

import psutil
import pytest

from farm.peers import HOST, hangs_up, is_running, ours, program, states, stock_environment, until
from support import run_cli
from tunefarm.cli.local_farm import LocalFarm
from tunefarm.farm import wire
from tunefarm.farm.client import TrackerClient
from tunefarm.farm.server.settings import Share, shares_of
from tunefarm.farm.tls import client_context
from tunefarm.support.errors import InputError


@pytest.fixture(scope="module")
def farm():
    with LocalFarm(1, device_arguments=["--max-upload-mib", "1"]) as farm:
        yield farm


def lease(farm):
    with TrackerClient(farm.host, farm.port) as tracker:
        return tracker.lease(farm.key, wait_seconds=30)


def run_stock(farm, folder, script):
    prelude = (
        f"import pytest, time, tvm, tvm.rpc\nHOST, PORT, KEY = {farm.host!r}, {farm.port}, {farm.key!r}\n"
    )
    (folder / "client.py").write_text(prelude + textwrap.dedent(script))
    done = subprocess.run(
        [sys.executable, "client.py"], cwd=folder, env=stock_environment(), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def test_stock_clients(farm, tmp_path):
    (tmp_path / "crash.c").write_text("int __tvm_ffi_crash(void) { return *(volatile int*)0; }")
    subprocess.run(["cc", "-c", "-fPIC", "crash.c"], cwd=tmp_path, check=True)
    output = run_stock(
        farm,
        tmp_path,
        """
        if __name__ == "__main__":
            from tvm.exec import query_rpc_tracker
            from tvm.s_tir import meta_schedule as ms
            import sys
            sys.argv = ["query", "--host", HOST, "--port", str(PORT)]
            query_rpc_tracker.main()
            tracker = tvm.rpc.connect_tracker(HOST, PORT)

            remote = tracker.request(KEY)
            remote.upload(bytearray(b"data"), "file")
            assert bytes(remote.download("file")) == b"data" and remote.listdir("") == "file"
            with pytest.raises(Exception, match="outside the session's work directory"):
                remote.upload(bytearray(b"data"), "../file")
            with pytest.raises(Exception, match="max-upload-mib"):
                for name in "ab":
                    remote.upload(bytearray(600_000), name)
            remote.upload("crash.o")
            with pytest.raises(Exception, match="SIGSEGV"):
                remote.load_module("crash.o")["crash"]()

            remote = tracker.request(KEY, session_timeout=0.5)
            time.sleep(1)
            with pytest.raises(tvm.error.RPCSessionTimeoutError):
                remote.upload(bytearray(1), "late")

            a = tvm.te.placeholder((64,), name="a")
            kernel = tvm.te.create_prim_func([a, tvm.te.compute((64,), lambda i: a[i] + 1)])
            import os; os.mkdir("built")
            tvm.compile(kernel.with_attr("global_symbol", "main"), "llvm").mod.export_library("built/k.tar")
            runner = ms.runner.RPCRunner(
                ms.runner.RPCConfig(HOST, PORT, KEY, session_timeout_sec=60),
                ms.runner.EvaluatorConfig(min_repeat_ms=1),
            )
            shapes = [ms.arg_info.TensorInfo("float32", [64])] * 2
            built = ms.runner.RunnerInput(os.path.abspath("built/k.tar"), "cpu", shapes)
            for future in runner.run([built] * 2):
                assert future.result().error_msg is None, future.result().error_msg
            print("measured")
        """,
    )
    assert "server:local" in output and "measured" in output


def test_bad_connections_neither_block_nor_stop_the_device(farm):
    granted = lease(farm)
    address = (granted.host, granted.port)
    with socket.create_connection(address, 30):  # Silent throughout.
        for data in [
            b"GET / HTTP/1.1\r\n\r\n",
            wire.greeting(""),
            wire.greeting(" "),
            wire.greeting("client:local:wrong"),
            wire.greeting(f"client:{granted.matchkey} -timeout=soon"),
            wire.DEVICE_MAGIC + wire.INT32.pack(1 << 30),
            wire.greeting("client:truncated")[:-3],
        ]:
            with socket.create_connection(address, 30) as connection:
                connection.sendall(data)
                connection.shutdown(socket.SHUT_WR)
                assert hangs_up(connection)
        for packet in (struct.pack("<Q", 1 << 40), struct.pack("<Q", 8) + b"\xff" * 8):
            with socket.create_connection(address, 30) as connection:
                connection.sendall(wire.greeting(f"client:{granted.matchkey}") + packet)
                assert connection.recv(4) == wire.DEVICE_MAGIC
                assert hangs_up(connection)
            granted = lease(farm)
    until(lambda: states(farm.port) == ["free"])  # The last lease was never claimed.


def test_a_killed_server_leaves_no_process_or_file():
    before = set(os.listdir(os.environ["TMPDIR"]))
    with (
        ours(
            "device", "--no-tracker", "--key", "k", "--port", 0, "--cores", min(os.sched_getaffinity(0))
        ) as server,
        socket.create_connection((HOST, server.ready["devices"][0]["port"]), 30) as client,
    ):
        client.sendall(wire.greeting("client:k"))
        until(lambda: len(psutil.Process(server.pid).children(True)) == 2)
        family = psutil.Process(server.pid).children(True)
        server.kill()
        until(lambda: not any(map(is_running, family)))
    assert set(os.listdir(os.environ["TMPDIR"])) == before


def test_one_server_offers_several_devices_and_refuses_outsiders(certificates):
    core = str(min(os.sched_getaffinity(0)))
    arguments = ["--cores", core, "--gpu", "0", "--gpu", "1"]
    with LocalFarm(1, tls=certificates / "ours/device", device_arguments=arguments) as farm:
        until(lambda: states(farm.port, farm.tls) == ["free", "free"])
        address = (HOST, int(farm.status().devices[0].address.rpartition(":")[2]))
        outsider = client_context(certificates / "theirs/client")
        outsider.load_verify_locations(certificates / "ours/client/ca.pem")
        for wrap in (lambda plain: plain, outsider.wrap_socket):
            try:
                with wrap(socket.create_connection(address, 30)) as connection:
                    connection.sendall(wire.greeting("client:local"))
                    answer = connection.recv(4)
            except TimeoutError:
                raise
            except OSError:
                answer = b""
            assert answer == b""


def test_shares():
    core = min(os.sched_getaffinity(0))
    assert shares_of([], [], [core]) == [Share((core,))]
    assert shares_of([[core]], [0, 1], []) == [Share((core,), 0), Share((core,), 1)]
    for core_sets, gpus in ([[8191]], []), ([], [0, 0]), ([[core]] * 2, [0, 1, 2]):
        with pytest.raises(InputError):
            shares_of(core_sets, gpus, [core])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--host", "0.0.0.0"], "--insecure"),
        (["--load-library", "none.so"], "none.so"),
        (["--key", ""], "key"),
    ],
)
def test_wrong_flags(flags, message):
    done = run_cli("device", "--no-tracker", "--key", "k", "--port", 0, *flags, expect=2, timeout=60)
    assert message in done.stderr


def greeted(port):
    connection = socket.create_connection((HOST, port), 30)
    connection.sendall(wire.greeting("client:k"))
    return connection


DIRECT = ("device", "--no-tracker", "--key", "k", "--port", 0)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to connect as another user")
@pytest.mark.parametrize("insecure", [False, True])
def test_on_loopback_another_user_is_served_only_if_that_is_asked_for(insecure):
    client = (
        "import os, socket, sys, encodings.idna; os.setuid(65534); "
        "connection = socket.create_connection(('127.0.0.1', int(sys.argv[1])), 30); "
        "connection.sendall(bytes.fromhex(sys.argv[2])); print(connection.recv(4).hex())"
    )
    with ours(*DIRECT, *["--insecure"] * insecure) as server:
        port = server.ready["devices"][0]["port"]
        command = [sys.executable, "-c", client, str(port), wire.greeting("client:k").hex()]
        answer = subprocess.run(command, capture_output=True, text=True).stdout
        assert (wire.DEVICE_MAGIC.hex() in answer) is insecure
        with greeted(port) as own:
            assert own.recv(4) == wire.DEVICE_MAGIC
        server.terminate()
        assert server.wait() == 0


def test_a_stalled_upload_ends_its_session_and_frees_the_device():
    start = (
        "from tunefarm.farm.server import relay; relay.STALLED_UPLOAD_SECONDS = 0.2; "
        "from tunefarm.cli.app import main; main()"
    )
    with program([sys.executable, "-c", start, *DIRECT, "--json"]) as server:
        port = server.ready["devices"][0]["port"]
        with greeted(port) as stalled, stalled.makefile("rb") as replies:
            stalled.sendall(wire.PACKET_LENGTH.pack(1000) + b"half")
            assert b"An upload stalled" in replies.read()
        with greeted(port) as later:
            assert later.recv(4) == wire.DEVICE_MAGIC
        server.terminate()
        assert server.wait() == 0
