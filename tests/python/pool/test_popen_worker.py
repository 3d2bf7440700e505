"""PopenWorker as a script written for TVM's uses it."""

import gc
import mmap
import os
import signal
import sys
import threading
import time

import pytest

from tunefarm.pool import PopenWorker, Worker, WorkerDied
from tunefarm.pool.processes import is_exiting


@pytest.fixture
def worker(server):
    with PopenWorker() as made:
        yield made


def answer(worker, *call, **options):
    worker.send(*call, **options)
    return worker.recv()


def test_each_failure_has_its_type_and_the_next_call_works(worker):
    with pytest.raises(TimeoutError):
        answer(worker, time.sleep, [60], timeout=0.01)
    assert not worker.is_alive()
    with pytest.raises(ChildProcessError):
        answer(worker, sys.exit, [3])
    with pytest.raises(ZeroDivisionError):
        answer(worker, divmod, (1, 0))
    assert answer(worker, int, ["ff"], {"base": 16}) == 255
    with pytest.raises(ChildProcessError, match="send"):
        worker.recv()


def test_send_neither_waits_nor_sees_later_changes(worker, tmp_path):
    def wait_for(path, items):
        while not path.exists():
            time.sleep(0.005)
        return items

    items = [1]
    worker.send(wait_for, (tmp_path / "go", items))
    items.append(2)
    assert worker.is_alive()
    (tmp_path / "go").touch()
    assert worker.recv() == [1]


def test_a_process_is_replaced_only_when_a_call_is_one_too_many(server, gone):
    with PopenWorker(os.umask, [0o27], maximum_uses=2) as worker:
        first = answer(worker, os.getpid)
        assert answer(worker, os.getpid) == first and not gone(first)
        assert answer(worker, os.umask, [0]) == 0o27 and gone(first)


def test_kill_drops_a_running_call_and_join_sees_the_end(worker, gone):
    first = answer(worker, os.getpid)
    worker.send(time.sleep, [60])
    worker.join(timeout=0.02)
    assert worker.is_alive()
    worker.kill()
    assert gone(first) and not worker.is_alive()
    worker.send(os._exit, [0])
    worker.join()
    assert not worker.is_alive()


def test_a_thread_left_running_can_write_more_than_a_pipe_holds(server, tmp_path, eventually):
    def chatter():
        threading.Thread(target=lambda: (time.sleep(0.05), print("x" * 200_000, flush=True))).start()

    with (tmp_path / "out").open("wb") as out, PopenWorker(stdout=out) as worker:
        answer(worker, chatter)
        eventually(lambda: (tmp_path / "out").stat().st_size == 200_001)


def test_a_dropped_worker_ends_its_process(server, eventually, gone):
    worker = PopenWorker()
    pid = answer(worker, os.getpid)
    del worker
    gc.collect()
    eventually(lambda: gone(pid))


def test_an_initializer_must_be_callable():
    with pytest.raises(TypeError, match="callable"):
        PopenWorker("set_up")


def test_a_process_that_is_on_its_way_out_at_the_deadline_has_died_and_not_timed_out(server, eventually):
    def fill_memory():
        sys.held = mmap.mmap(-1, 1 << 29, mmap.MAP_PRIVATE)
        sys.held[::4096] = bytes(1 << 17)

    with Worker() as worker:
        worker.call(fill_memory)
        pid = worker.pid
        assert not is_exiting(pid)
        os.kill(pid, signal.SIGTERM)
        eventually(lambda: is_exiting(pid))
        with pytest.raises(WorkerDied) as death:
            worker._child.receive(0)
    assert death.value.signal == signal.SIGTERM
