import ast
import os
import platform
import shutil
import signal
import threading
import venv
from pathlib import Path

import pytest

from tunefarm import guest
from tunefarm.pool import Environment, RemoteError, StatefulWorker, StateLost, Stored, TaskTimeout
from tunefarm.support.errors import InputError, SetupError

SOURCE = """\
import ctypes, os, subprocess, time

class Counter:
    def __init__(self, total):
        self.total = total
    def add(self, step=1):
        print("adding", step)
        self.total += step
        return self.total
    def __del__(self):
        print("released")

def fail():
    raise ValueError("wrong size")

def hog():
    block = b"x" * (150 << 20)
    time.sleep(600)

def daemon():
    return int(subprocess.check_output("sleep 600 >/dev/null & echo $!", shell=True, start_new_session=True))
"""
WORKLOAD = """\
from tunefarm import PythonKernel, Space, Workload
from beside import FACTOR

workload = Workload("scale", PythonKernel(lambda k: lambda x: FACTOR * k * x), Space({"k": [1, 2]}), flops=3)
"""


@pytest.fixture
def worker(server):
    with StatefulWorker(timeout=60, memory_limit_bytes=100 << 20) as fresh:
        fresh.load_source(SOURCE, "op")
        yield fresh


@pytest.fixture(scope="module")
def bare_venv(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare venv")
    venv.create(folder, symlinks=True)
    return folder


def other_python(*versions):
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    for version in versions:
        on_path = shutil.which(f"python{version}")
        for found in [*pyenv.glob(f"versions/{version}.*/bin/python"), on_path]:
            if found and "shims" not in str(found):
                return found
    return pytest.skip(f"no Python {' or '.join(versions)} is installed")


def test_values_stay_between_calls(worker):
    worker.store("start", 10)
    assert worker.call("op.Counter", Stored("start"), store="counter") is None
    assert worker.call("counter.add", kwargs={"step": 5}) == 15
    assert worker.output == "adding 5\n"
    assert worker.load("counter.total") == 15
    worker.release("counter")
    assert worker.output == "released\n"
    with pytest.raises(RemoteError, match=r"nothing called 'counter'\. It holds: op, start"):
        worker.load("counter")


def test_an_exception_brings_its_traceback_and_loses_nothing(worker):
    with pytest.raises(RemoteError, match="ValueError: wrong size") as caught:
        worker.call("op.fail")
    assert (caught.value.kind, [line for _, line in caught.value.places]) == ("ValueError", [14])
    assert 'raise ValueError("wrong size")' in str(caught.value.__cause__)
    with pytest.raises(RemoteError) as caught:
        worker.load_source("x = 1\ndef (:", "broken")
    assert (caught.value.kind, caught.value.places[-1][1]) == ("SyntaxError", 2)
    assert worker.call("op.os.getpid") == worker.pid


def test_only_plain_data_crosses(worker):
    loop = []
    loop.append(loop)
    with pytest.raises(InputError, match="not plain data"):
        worker.store("x", object())
    with pytest.raises(InputError, match="contains itself"):
        worker.store("x", loop)
    with pytest.raises(InputError, match="identifier"):
        worker.store("a.b", 1)
    with pytest.raises(RemoteError, match="Counter is not plain data"):
        worker.call("op.Counter", 1)
    worker.import_module("numpy", "np")
    assert worker.call("np.sum", [1, 2]) == 3


@pytest.mark.parametrize("ending", ["crash", "timeout", "memory", "idle", "kill"])
def test_a_death_is_lost_state_until_a_restart(worker, ending, gone):
    daemon = worker.call("op.daemon")
    if ending == "crash":
        with pytest.raises(StateLost) as caught:
            worker.call("op.ctypes.string_at", 0)
        assert caught.value.signal == signal.SIGSEGV
    elif ending == "timeout":
        with pytest.raises(TaskTimeout):
            worker.call("op.time.sleep", 600, timeout=0.05)
    elif ending == "memory":
        with pytest.raises(StateLost) as caught:
            worker.call("op.hog")
        assert caught.value.out_of_memory
    elif ending == "idle":
        os.kill(worker.pid, signal.SIGKILL)
    else:
        worker.kill()
    for _ in range(2):
        with pytest.raises(StateLost, match="restart"):
            worker.call("op.os.getpid")
    assert gone(daemon)
    worker.restart()
    with pytest.raises(RemoteError, match="It holds: nothing"):
        worker.load("op")


def test_close_from_another_thread_ends_a_call(worker, tmp_path, eventually):
    closer = threading.Thread(target=lambda: eventually((tmp_path / "begun").exists) and worker.close())
    closer.start()
    with pytest.raises(StateLost, match="on request"):
        worker.call("op.subprocess.call", ["sh", "-c", 'touch "$0"; sleep 600', str(tmp_path / "begun")])
    closer.join()


@pytest.mark.parametrize("versions", [None, ("3.8", "3.9"), ("3.13", "3.12")], ids=str)
def test_a_workload_file_loads_where_tunefarm_is_absent(server, bare_venv, tmp_path, monkeypatch, versions):
    monkeypatch.setenv("PYTHONPATH", str(Path(guest.__file__).parents[2]))
    (tmp_path / "beside.py").write_text("FACTOR = 10")
    (tmp_path / "json.py").write_text(WORKLOAD, encoding="utf-8-sig", newline="\r\n")
    monkeypatch.chdir(tmp_path)
    environment = Environment(other_python(*versions) if versions else bare_venv)
    if "tunefarm" in environment.probe().packages:
        pytest.skip("that interpreter has the real tunefarm")
    with StatefulWorker(environment) as worker:
        worker.load_file("json.py", "file")
        assert worker.load("file.workload.space.knobs") == {"k": [1, 2]}
        assert worker.load("file.workload.flops") == 3
        worker.call("file.workload.kernel.make", kwargs={"k": 2}, store="run")
        assert worker.call("run", 4) == 80
        with pytest.raises(RemoteError, match="stand-in"):
            worker.load_source("from tunefarm import tune", "x")


def test_the_guest_parses_as_python_3_8():
    for path in Path(guest.__file__).parent.glob("*.py"):
        assert ast.parse(path.read_text(), feature_version=(3, 8)).body


def test_variables_threads_cores_and_prefix_reach_the_process(server, bare_venv):
    core = max(os.sched_getaffinity(0))
    environment = Environment(bare_venv, {"EXTRA": "a b"}, threads=3, cores=[core])
    with StatefulWorker(environment, command_prefix=["env", "PREFIXED=1"]) as worker:
        worker.import_module("os", "os")
        names = ["EXTRA", "OMP_NUM_THREADS", "PREFIXED", "VIRTUAL_ENV"]
        assert [worker.call("os.getenv", name) for name in names] == ["a b", "3", "1", str(bare_venv)]
        assert os.sched_getaffinity(worker.pid) == {core}


def test_a_probe_tells_environments_apart_but_not_locations(server, bare_venv, tmp_path):
    ours, bare = Environment().probe(), Environment(bare_venv).probe()
    assert ours.python_version == bare.python_version == platform.python_version()
    assert "numpy" in ours.packages
    assert not bare.packages
    assert str(bare_venv) in bare.prefixes
    variants = [Environment(bare_venv, threads=2).probe(), Environment(bare_venv, {"A": "1"}).probe()]
    assert len({info.fingerprint for info in [ours, bare, *variants]}) == 4
    venv.create(tmp_path / "twin", symlinks=True)
    twin = Environment(tmp_path / "twin")
    assert twin.probe().fingerprint == bare.fingerprint
    shutil.rmtree(tmp_path / "twin")
    assert twin.probe().fingerprint == bare.fingerprint  # From the cache: it could no longer run.


def test_unusable_interpreters_are_explained(server, tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(InputError, match="no working bin/python"):
        Environment(tmp_path)
    with pytest.raises(InputError, match="does not exist"):
        Environment(tmp_path / "absent")
    with pytest.raises(InputError, match="not executable"):
        Environment(tmp_path / "notes.txt")
    with pytest.raises(SetupError, match="exited with code 1"):
        Environment("false").probe()
    with pytest.raises(SetupError, match="Install it"):
        StatefulWorker(command_prefix=["no-such-program"])


def test_an_old_interpreter_is_named(server):
    with pytest.raises(SetupError, match="This is Python"):
        Environment(other_python("2.7", "3.7", "3.6")).probe()
