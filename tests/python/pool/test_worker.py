import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import cloudpickle
import psutil
import pytest

from tunefarm.pool import ForkServer, PopenPoolExecutor, TaskTimeout, Worker, WorkerDied
from tunefarm.support.errors import SetupError


@pytest.fixture
def worker(server):
    with Worker() as fresh:
        yield fresh


def test_state_persists_in_one_threadless_process_until_it_dies(worker):
    assert (worker.alive, worker.pid) == (False, None)
    worker.call(lambda: setattr(sys, "kept", 1))
    assert worker.call(lambda: (sys.kept, os.getpid())) == (1, worker.pid)
    assert psutil.Process(worker.pid).num_threads() == 1
    with pytest.raises(WorkerDied):
        worker.call(os.abort)
    assert not worker.alive
    assert not worker.call(lambda: hasattr(sys, "kept"))
    worker.close()
    with pytest.raises(RuntimeError, match="closed"):
        worker.call(int)


def test_large_messages_cross_both_ways(worker):
    data = os.urandom(1 << 20) * 30
    assert worker.call(lambda received: received, data) == data


@pytest.mark.parametrize("ending", ["timeout", "crash", "kill", "close"])
def test_every_descendant_and_temporary_file_ends_with_the_worker(worker, ending, spawn_strays, gone):
    pids = [*worker.call(spawn_strays), worker.pid]
    litter = Path(worker.call(lambda: subprocess.check_output("mktemp", text=True).strip()))
    with Worker() as neighbour:
        spared = neighbour.call(spawn_strays)
        assert litter.exists()
        if ending == "timeout":
            with pytest.raises(TaskTimeout):
                worker.call(time.sleep, 600, timeout=0.01)
        elif ending == "crash":
            with pytest.raises(WorkerDied):
                worker.call(os.abort)
        else:
            getattr(worker, ending)()
        assert gone(*pids)
        assert not litter.parent.exists()
        assert not any(map(gone, spared))


def test_a_forked_child_neither_hides_a_death_nor_answers(worker):
    assert worker.call(lambda: bool(os.fork())) is True
    with pytest.raises(WorkerDied, match="code 4"):
        worker.call(lambda: os._exit(4) if os.fork() else time.sleep(600))


def test_kill_from_another_thread_aborts_a_call(worker, tmp_path, eventually):
    killer = threading.Thread(target=lambda: eventually((tmp_path / "begun").exists) and worker.kill())
    killer.start()
    with pytest.raises(WorkerDied, match="on request"):
        worker.call(lambda: ((tmp_path / "begun").touch(), time.sleep(600)))
    killer.join()
    assert worker.call(abs, -1) == 1


def test_workers_follow_the_folder_import_path_and_variables(worker, tmp_path, monkeypatch):
    monkeypatch.setenv("SET_AFTER_THE_SERVER", "1")
    assert worker.call(os.getenv, "SET_AFTER_THE_SERVER") == "1"
    (tmp_path / "late_module.py").write_text("import os\ndef where(): return os.getcwd()")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    assert worker.call(__import__("late_module").where) == str(tmp_path)


def test_servers_are_shared_and_end_with_their_last_user(gone):
    env = {"SHARED": "1"}
    launched = []
    thread = threading.Thread(target=lambda: launched.append(ForkServer.shared(env=env)))
    thread.start()
    thread.join()  # The server must outlive the thread that launched it.
    with Worker(env=env) as worker:
        with launched[0] as reference, PopenPoolExecutor(1, env=env) as pool:
            assert worker.call(os.getppid) == pool.submit(os.getppid).result() == reference.pid
        reference.close()
        assert worker.call(os.getppid) == reference.pid
    assert gone(reference.pid)


def test_a_killed_server_is_launched_again(gone):
    def kill_the_server():
        print(subprocess.Popen(["sleep", "600"], process_group=0).pid)
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(600)

    with Worker(env={"DOOMED": "1"}) as worker:
        with pytest.raises(WorkerDied, match="fork server") as caught:
            worker.call(kill_the_server)
        assert gone(int(caught.value.output))
        os.kill(worker.call(os.getppid), signal.SIGKILL)
        worker.kill()
        assert worker.call(abs, -1) == 1


def test_a_hung_preload_can_be_timed_out_or_killed(tmp_path, monkeypatch):
    (tmp_path / "hung_preload.py").write_text("import time; time.sleep(600)")
    monkeypatch.syspath_prepend(tmp_path)
    worker = Worker(preload=["hung_preload"], startup_timeout=0.2)
    with worker, pytest.raises(SetupError, match="import hung_preload"):
        worker.call(int)
    pool = PopenPoolExecutor(1, preload=["hung_preload"])
    future = pool.submit(int)
    pool.kill()
    assert future.done()


def test_workers_do_not_share_preloaded_random_state():
    with Worker(preload=["numpy.random"]) as one, Worker(preload=["numpy.random"]) as two:
        assert len({w.call(lambda: sys.modules["numpy.random"].rand()) for w in (one, two)}) == 2


def test_replacing_workers_leaks_no_descriptor(worker, server):
    def descriptors():
        worker.kill()
        worker.call(int)
        return psutil.Process().num_fds(), psutil.Process(server.pid).num_fds()

    before = descriptors()
    after = [descriptors() for _ in range(20)][-1]
    # The server may not yet have closed its copies of the newest worker's three.
    assert after[0] <= before[0]
    assert after[1] <= before[1] + 3


OWNER = """
import os, pickle, sys, time
from tunefarm.pool import PopenPoolExecutor, Scratch

scratch = Scratch()
with PopenPoolExecutor(1) as pool:
    pids = pool.submit(pickle.loads(bytes.fromhex(sys.argv[1]))).result()
    pids += pool.submit(lambda: [os.getpid(), os.getppid()]).result()
    if (bystander := os.fork()) == 0:
        os.setsid()
        time.sleep(600)
    future = pool.submit(time.sleep, 600)
    print(bystander, *pids, flush=True)
    future.result()
"""


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_nothing_outlives_an_unguarded_script(number, tmp_path, spawn_strays, eventually, gone):
    """Its forked child, which lives on with copies of its sockets and locks, must not keep anything alive."""
    (tmp_path / "owner.py").write_text(OWNER)
    temporary = tempfile.mkdtemp(dir=tmp_path)
    with subprocess.Popen(
        [sys.executable, tmp_path / "owner.py", cloudpickle.dumps(spawn_strays).hex()],
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env={**os.environ, "TMPDIR": temporary},
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as owner:
        bystander, *pids = map(int, owner.stdout.readline().split())
        try:
            assert len(os.listdir(temporary)) == 2
            assert owner.pid not in map(os.getpgid, pids)
            os.killpg(owner.pid, number)
            eventually(lambda: gone(owner.pid, *pids) and not os.listdir(temporary))
        finally:
            os.kill(bystander, signal.SIGKILL)
            owner.kill()


def test_the_package_is_light_to_import():
    check = "import sys, tunefarm.pool; assert not {'numpy', 'tvm'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
