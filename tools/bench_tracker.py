"""Our tracker beside the stock one: latency, grant rate, a storm of connects, and memory."""

import contextlib
import errno
import json
import os
import resource
import select
import signal
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator

import psutil

from benchkit import Report, arguments
from tunefarm.farm.wire import INT32, TRACKER_MAGIC, frame

HOST = "127.0.0.1"
OURS = [sys.executable, "-m", "tunefarm", "tracker", "--port", "0", "--silent", "--json"]
STOCK = [
    sys.executable,
    "-c",
    "import json, signal; from tvm.rpc.tracker import Tracker; "
    f"tracker = Tracker({HOST!r}, 19190, 19290, silent=True); "
    "print(json.dumps({'port': tracker.port}), flush=True); signal.pause()",
]
REQUEST = [4, "k", "", 1]


@contextlib.contextmanager
def running(command: list[str]) -> Iterator[tuple[int, psutil.Process]]:
    """The tracker's port and the process that serves it."""
    # The stock tracker warns of every peer that leaves.
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True
    ) as process:
        try:
            port = json.loads(process.stdout.readline())["port"]
            parent = psutil.Process(process.pid)
            yield port, [parent, *parent.children()][-1]
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def receive(peer: socket.socket) -> bytes:
    return peer.recv(INT32.unpack(peer.recv(4, socket.MSG_WAITALL))[0], socket.MSG_WAITALL)


def connect(stack: contextlib.ExitStack, port: int) -> socket.socket:
    peer = stack.enter_context(socket.create_connection((HOST, port)))
    peer.sendall(TRACKER_MAGIC)
    assert peer.recv(4) == TRACKER_MAGIC
    return peer


def offer(index: int) -> list[object]:
    return [3, "k", [1000 + index, f"k:{index:05}"], None]


def connect_devices(stack: contextlib.ExitStack, port: int, count: int) -> list[socket.socket]:
    devices = [connect(stack, port) for _ in range(count)]
    for index, device in enumerate(devices):
        device.sendall(frame([5, {"key": "server:k", "addr": [None, 1000 + index]}]))
    for device in devices:
        device.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        receive(device)
    return devices


def latency(port: int, rounds: int, *, in_pieces: bool) -> float:
    """Median seconds to offer a device and be granted it. Stock peers write length and body apart."""
    with contextlib.ExitStack() as stack:
        device, client = connect_devices(stack, port, 1)[0], connect(stack, port)
        times = []
        for _ in range(rounds):
            start = time.perf_counter()
            for peer, data in ((device, frame(offer(0))), (client, frame(REQUEST))):
                for piece in (data[:4], data[4:]) if in_pieces else (data,):
                    peer.sendall(piece)
                receive(peer)
            times.append(time.perf_counter() - start)
    return statistics.median(times)


def grant_rate(port: int, server: psutil.Process, count: int, seconds: float) -> tuple[float, float]:
    """Grants per second and per second of the tracker's CPU time. A granted device offers again at once."""
    with contextlib.ExitStack() as stack:
        devices = connect_devices(stack, port, count)
        clients = [connect(stack, port) for _ in range(count)]
        offers, request = [frame(offer(index)) for index in range(count)], frame(REQUEST)
        poller = stack.enter_context(select.epoll())
        for peer, data in (*zip(devices, offers, strict=True), *((client, request) for client in clients)):
            poller.register(peer, select.EPOLLIN)
            peer.sendall(data)
        grants, start, cpu = 0, time.perf_counter(), sum(server.cpu_times()[:2])
        while (elapsed := time.perf_counter() - start) < seconds:
            for descriptor, _ in poller.poll(1):
                reply = os.read(descriptor, 4096)
                if reply.endswith(b'"]]'):
                    index = int(reply[-8:-3])
                    devices[index].send(offers[index])
                    os.write(descriptor, request)
                    grants += 1
        return grants / elapsed, grants / (sum(server.cpu_times()[:2]) - cpu)


def connects_answered(port: int, count: int, seconds: float) -> int:
    with contextlib.ExitStack() as stack:
        poller = stack.enter_context(select.epoll())
        for _ in range(count):
            peer = stack.enter_context(socket.socket())
            peer.setblocking(False)
            assert peer.connect_ex((HOST, port)) in (0, errno.EINPROGRESS)
            poller.register(peer, select.EPOLLOUT)
        answered, deadline = 0, time.monotonic() + seconds
        while answered < count and time.monotonic() < deadline:
            for descriptor, ready in poller.poll(0.1):
                if ready == select.EPOLLOUT:
                    os.write(descriptor, TRACKER_MAGIC)
                    poller.modify(descriptor, select.EPOLLIN)
                else:
                    answered += ready == select.EPOLLIN and os.read(descriptor, 4) == TRACKER_MAGIC
                    poller.unregister(descriptor)
        return answered


def megabytes_with(port: int, server: psutil.Process, count: int) -> float:
    with contextlib.ExitStack() as stack:
        for index, device in enumerate(connect_devices(stack, port, count)):
            device.sendall(frame(offer(index)))
            receive(device)
        return server.memory_info().rss / 1e6


def main() -> None:
    quick = arguments(__doc__).parse_args().quick
    devices, crowd, rounds, seconds = (1000, 10_000, 30, 1.0) if quick else (1000, 10_000, 60, 3.0)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    report = Report("tracker")
    with running(OURS) as ours, running(STOCK) as stock:
        for label, in_pieces, target in (("stock peers", True, 20), ("one write a message", False, 20)):
            mine, theirs = (latency(port, rounds, in_pieces=in_pieces) for port, _ in (ours, stock))
            detail = f"{mine * 1e3:.3f} ms against {theirs * 1e3:.3f} ms"
            report.figure(
                f"offer and grant, {label}", theirs / mine, "x sooner", at_least=target, detail=detail
            )

        pairs = [[grant_rate(*side, devices, seconds) for side in (ours, stock)] for _ in range(3)]
        for column, label, target in ((0, "a second", 1.5), (1, "a second of the tracker's CPU", None)):
            mine, theirs = (statistics.median(pair[side][column] for pair in pairs) for side in (0, 1))
            detail = f"{mine:,.0f} against {theirs:,.0f}"
            report.figure(
                f"grants {label}, {devices:,} devices", mine / theirs, "x", at_least=target, detail=detail
            )

        mine, theirs = (connects_answered(port, devices, 3 * seconds) for port, _ in (ours, stock))
        detail = f"within {3 * seconds:g} s; stock: {theirs}"
        report.figure("simultaneous connects answered", mine, at_least=devices, detail=detail)
        report.figure(f"memory with {crowd:,} devices", megabytes_with(*ours, crowd), "MB", at_most=300)


if __name__ == "__main__":
    main()
