"""Real servers and hand-driven peers for the farm's tests. Everything binds 127.0.0.1."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import threading
import time

import psutil

from support import TUNEFARM
from tunefarm.farm import net, wire
from tunefarm.farm.client import TrackerClient
from tunefarm.farm.tracker.service import Tracker
from tunefarm.farm.tracker.web import serve_status

HOST = "127.0.0.1"


def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.03)
    return value


def status_of(port, tls=None):
    with TrackerClient(HOST, port, tls=tls) as client:
        return client.status()


def states(port, tls=None):
    return sorted(device.state for device in status_of(port, tls).devices)


def unused_port():
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def tracker_thread(**options):
    """A tracker in this process, so that a test can shorten its policy. Yields its two ports."""
    tracker = Tracker(**options)
    listeners = [net.listen(HOST, 0, None, secured=False) for _ in range(2)]
    stop = threading.Event()

    async def serve():
        both = asyncio.gather(tracker.serve(listeners[0]), serve_status(tracker, listeners[1]))
        await asyncio.to_thread(stop.wait)
        assert not both.done(), both.exception()
        both.cancel()
        await asyncio.gather(both, return_exceptions=True)

    thread = threading.Thread(target=lambda: asyncio.run(serve()))
    ports = [listener.getsockname()[1] for listener in listeners]
    thread.start()
    try:
        yield ports
    finally:
        stop.set()
        thread.join()


@contextlib.contextmanager
def program(command, **options):
    """A server that prints a JSON line once it listens. That line is the process's `ready`."""
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, start_new_session=True, **options
    ) as process:
        try:
            process.ready = json.loads(process.stdout.readline())
            yield process
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                family = psutil.Process(process.pid).children(recursive=True)
                for number in (signal.SIGCONT, signal.SIGKILL):
                    os.killpg(process.pid, number)
                process.wait()
                until(lambda: not any(map(is_running, family)))


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def ours(*arguments, **options):
    return program([*TUNEFARM, *arguments, "--json"], **options)


def stock_environment():
    return {**os.environ, "PYTHONPATH": os.path.join(os.path.dirname(__file__), "without_torch")}


def _stock(statement):
    script = (
        f"import json, os, sys, tvm.rpc, tvm.rpc.tracker; server = tvm.rpc.{statement}; "
        "print(json.dumps({'port': server.port}), flush=True); sys.stdin.read(); os.killpg(0, 9)"
    )
    return program([sys.executable, "-c", script], stdin=subprocess.PIPE, env=stock_environment())


def stock_tracker():
    port = unused_port()
    return _stock(f"tracker.Tracker({HOST!r}, {port}, {port + 50}, silent=True)")


def stock_device(tracker_port, key, offering=None):
    """`offering` names a further function for it to have."""
    port = unused_port()
    options = f"tracker_addr={(HOST, tracker_port)}, key={key!r}, silent=True"
    if offering:
        options += f", server_init_callback=lambda: tvm.register_global_func({offering!r}, print)"
    return _stock(f"Server({HOST!r}, {port}, {port + 50}, {options})")


class RawPeer:
    """Speaks to a tracker with none of our client's code."""

    def __init__(self, port):
        self.socket = socket.create_connection((HOST, port), 10)
        self.socket.sendall(wire.TRACKER_MAGIC)
        assert self.socket.recv(4) == wire.TRACKER_MAGIC
        self._stream = self.socket.makefile("rb")

    def send(self, *message):
        body = json.dumps(message).encode()
        self.socket.sendall(struct.pack("<i", len(body)) + body)

    def receive_raw(self):
        return self._stream.read(struct.unpack("<i", self._stream.read(4))[0])

    def receive(self):
        return json.loads(self.receive_raw())

    def ask(self, *message):
        self.send(*message)
        return self.receive()

    def offer(self, key, port, token="0"):
        assert self.ask(5, {"key": f"server:{key}", "addr": [None, port]}) == 0
        assert self.ask(3, key, [port, f"{key}:{token}"], None) == 0
        return self

    def close(self):
        self._stream.close()
        self.socket.close()


def hangs_up(connection):
    """Reads until the other end closes; a socket timeout fails the test."""
    with contextlib.suppress(ConnectionError):
        while connection.recv(1 << 16):
            pass
    return True
