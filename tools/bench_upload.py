"""How long 1 GB of arguments takes to reach a device on loopback, beside a bare socket."""

import contextlib
import dataclasses
import socket
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import psutil

from benchkit import Report, arguments
from drill_kit import GOOD, build_jobs
from tunefarm import LocalFarm, RPCRunner
from tunefarm.checking.arguments import Argument

BYTES = 10**9


def bare_socket_seconds(data):
    began, received = time.monotonic(), bytearray(len(data))
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as sender,
        listener.accept()[0] as receiver,
        ThreadPoolExecutor(1) as thread,
    ):
        thread.submit(sender.sendall, data)
        assert receiver.recv_into(received, len(data), socket.MSG_WAITALL) == len(data)
    return time.monotonic() - began


def processor_seconds():
    """Of this process and all that it has started, by process."""
    found = {}
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            found[process.pid] = sum(process.cpu_times()[:4])
    return found


def main():
    arguments(__doc__).parse_args()
    report, data = Report("upload"), b"\1" * BYTES
    with tempfile.TemporaryDirectory() as folder:
        small = build_jobs(Path(folder))[GOOD]
    large = (
        Argument(role="input", dtype="float32", shape=(BYTES // 4,), initial="large"),
        Argument(role="output", dtype="float32", shape=(4096,)),
    )
    problem = msgspec.structs.replace(small.problem, arguments=large)
    job = dataclasses.replace(small, problem=problem, blobs={**small.blobs, "large": data})
    with LocalFarm(1) as farm, RPCRunner(farm.key, farm.host, farm.port, number=1, repeat=1) as runner:
        seconds, spent = [], []
        for each in (small, job, job):
            began = time.monotonic()
            assert (result := runner.measure(each)).ok, result.error_msg
            seconds.append(time.monotonic() - began)
            spent.append(processor_seconds())
    detail = f"{seconds[2]:.2g} s once it is there; a bare socket takes {bare_socket_seconds(data):.2g} s"
    report.figure("sending 1 GB and timing a kernel on it", seconds[1], "s", at_most=10, detail=detail)
    shares = [after - spent[0].get(pid, 0) for pid, after in spent[1].items()]
    largest = ", ".join(f"{each:.2g}" for each in sorted(shares)[:-5:-1])
    report.figure("its processor time, host and device", sum(shares), "s", detail=f"by process: {largest}")


if __name__ == "__main__":
    main()
