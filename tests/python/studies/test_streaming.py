import contextlib
import json
import signal
import subprocess
import time

import psutil
import pytest

from support import TUNEFARM, run_cli
from tunefarm.device.cores import CoreLease, usable_cores


@contextlib.contextmanager
def streamed(*arguments):
    command = [*TUNEFARM, *map(str, arguments), "--events"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def until(process, kind):
    return next(event for event in map(json.loads, process.stdout) if event["event"] == kind)


def hanging(tmp_path):
    return f"open({str(tmp_path / 'began')!r}, 'w').close(); time.sleep(600)"


def await_hang(tmp_path):
    while not (tmp_path / "began").exists():
        time.sleep(0.02)


def suite_of(statement):
    return f"[[benchmark]]\nlabel = 'a'\nsetup = 'import time'\nstatement = {json.dumps(statement)}\n"


def cores_are_free():
    with CoreLease(usable_cores(), wait_seconds=0) as lease:
        return lease.granted


@pytest.mark.parametrize("command", ["compare", "suite"])
def test_leases_are_freed_when_the_reader_goes_away(command, python_workload, write, tmp_path):
    body = hanging(tmp_path)
    path = write("suite.toml", suite_of(body)) if command == "suite" else python_workload(body)
    with streamed(command, path, "--timeout", 900) as process:
        assert until(process, "start")["version"] == 1
        await_hang(tmp_path)
        workers = psutil.Process(process.pid).children(recursive=True)
        assert not cores_are_free()
        process.stdout.close()
        assert process.wait(30) == 1
        assert process.stderr.read() == ""
    assert cores_are_free() and not psutil.wait_procs(workers, timeout=5)[1]


def test_watching_cancels_a_stale_run_and_outlives_a_broken_file(write, tmp_path):
    path = write("suite.toml", suite_of(hanging(tmp_path)))
    with streamed("suite", path, "--watch", "--timeout", 900, "--meters", "time") as process:
        await_hang(tmp_path)
        write("suite.toml", "[[bench")
        until(process, "cancelled")
        assert "not valid TOML" in until(process, "error")["message"]
        assert cores_are_free()
        write("suite.toml", suite_of("1"))
        assert until(process, "result")["cases"][0]["status"] == "ok"
        process.send_signal(signal.SIGINT)
        process.wait(30)
        assert "Traceback" not in process.stderr.read()


def test_outputs_that_would_clash_are_refused(write, tmp_path):
    path, log = write("suite.toml", suite_of("1")), tmp_path / "log"
    assert "Give one of them" in run_cli("suite", path, "--json", "--events", expect=2).stderr
    assert "already in use" in run_cli("suite", path, "--csv", log, "--log", log, expect=2).stderr
