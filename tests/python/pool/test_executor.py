import concurrent.futures
import ctypes
import gc
import io
import os
import pickle
import signal
import subprocess
import sys
import threading
import time

import pytest

from tunefarm.pool import PopenPoolExecutor, StatusKind, TaskTimeout, WorkerDied
from tunefarm.support.errors import InputError, SetupError

MIB = 1 << 20


@pytest.fixture(scope="module")
def pool(server):
    with PopenPoolExecutor(1, timeout=60) as executor:
        yield executor


def test_closures_keywords_output_and_run_time(pool):
    offset = 5

    def task(a, *, fn):
        print("python")
        ctypes.CDLL(None).printf(b"c\n")
        print("errors", file=sys.stderr)
        time.sleep(0.02)
        return a + fn + offset

    future = pool.submit(task, 1, fn=2)
    assert (future.result(), future.output) == (8, "python\nc\nerrors\n")
    assert future.seconds >= 0.02
    assert list(pool.map(lambda x: x * x, range(4))) == [0, 1, 4, 9]


@pytest.mark.parametrize(
    "hang",
    [
        lambda: time.sleep(600),
        lambda: ctypes.PyDLL(None).sleep(600),
        lambda: os.kill(os.getpid(), signal.SIGSTOP),
        lambda: [os.write(1, b"before" * 1000) and None for _ in iter(int, 1)],
    ],
    ids=["asleep", "holding the GIL", "stopped", "printing"],
)
def test_a_hung_task_times_out_and_the_next_one_runs(pool, hang):
    future = pool.submit_task(lambda: (print("before"), hang()), timeout=0.3)
    with pytest.raises(TaskTimeout, match=r"0\.3 s") as caught:
        future.result()
    assert "before" in caught.value.output
    assert future.output == caught.value.output
    assert pool.submit(abs, -1).result() == 1


@pytest.mark.parametrize(
    ("die", "number", "code", "words"),
    [
        (lambda: ctypes.string_at(0), signal.SIGSEGV, None, "SIGSEGV"),
        (os.abort, signal.SIGABRT, None, "SIGABRT"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), signal.SIGKILL, None, "SIGKILL"),
        (lambda: os._exit(0), None, 0, "code 0"),
        (lambda: sys.exit(3), None, 3, "code 3"),
        (lambda: os.closerange(3, 1000), None, 1, "code 1"),
    ],
)
def test_a_death_gives_its_signal_or_code_and_the_output(pool, die, number, code, words):
    error = pool.submit(lambda: (print("last words"), die())).exception()
    for copy in (error, pickle.loads(pickle.dumps(error))):
        assert isinstance(copy, WorkerDied)
        assert (copy.signal, copy.exit_code, copy.out_of_memory) == (number, code, False)
        assert words in str(copy)
        assert "last words" in copy.output
    assert pool.submit(abs, -1).result() == 1


def test_exceptions_keep_their_class_and_traceback_even_when_awkward(pool):
    class TwoParts(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")
            self.first = first

    def plain_failure():
        raise KeyError("k")

    def with_constructor():
        raise TwoParts(1, 2)

    def with_lock():
        raise ValueError(threading.Lock())

    error = pool.submit(plain_failure).exception()
    assert isinstance(error, KeyError)
    assert "in plain_failure" in str(error.__cause__)
    error = pool.submit(with_constructor).exception()
    assert (type(error), str(error), error.first) == (TwoParts, "1 and 2", 1)
    error = pool.submit(with_lock).exception()
    assert isinstance(error, ValueError)
    assert "lock" in str(error)


def test_pickling_failures_name_the_step_and_spare_the_worker(pool):
    class Unloadable:
        def __reduce__(self):
            return int, ("not a number",)

    pid = pool.submit(os.getpid).result()
    assert "could not be pickled" in pool.submit(id, threading.Lock()).exception().__notes__[0]
    assert "could not unpickle the task" in pool.submit(id, Unloadable()).exception().__notes__[0]
    assert "a lock, cannot be pickled" in str(pool.submit(lambda: threading.Lock()).exception())
    assert "result could not be unpickled" in pool.submit(Unloadable).exception().__notes__[0]
    assert pool.submit(os.getpid).result() == pid


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_signal_while_idle_is_not_blamed_on_the_next_task(pool, number):
    for _ in range(5):
        os.kill(pool.submit(os.getpid).result(), number)
    assert pool.submit(abs, -1).result() == 1


def test_a_flood_of_output_keeps_a_bounded_tail(pool):
    future = pool.submit(lambda: print("x" * (50 * MIB), "end"))
    assert future.result() is None
    assert future.output.endswith("x end\n")
    assert len(future.output) < 20_000


def test_memory_limit_covers_children_but_counts_shared_pages_once(pool):
    hog = [sys.executable, "-c", "import time; x = b'x' * (150 << 20); time.sleep(600)"]
    error = pool.submit_task(subprocess.run, [hog], memory_limit_bytes=100 * MIB).exception()
    assert error.out_of_memory
    assert "100 MiB" in str(error)

    def share():
        block = b"x" * (50 * MIB)
        for _ in range(3):
            if os.fork() == 0:
                time.sleep(0.3)
                os._exit(0)
        for _ in range(3):
            os.wait()
        return len(block)

    assert pool.submit_task(share, memory_limit_bytes=150 * MIB).result() == 50 * MIB


def test_map_with_error_catching_keeps_order(server):
    with PopenPoolExecutor(2, timeout=1) as pool:
        tasks = [lambda: time.sleep(600), lambda: 7, lambda: 1 / 0, os.abort]
        results = list(pool.map_with_error_catching(lambda task: task(), tasks))
    assert [result.status.name for result in results] == ["TIMEOUT", "COMPLETE", "EXCEPTION", "EXCEPTION"]
    assert results[1] == (StatusKind.COMPLETE, 7)
    assert isinstance(results[0].value, TimeoutError)
    assert isinstance(results[3].value, ChildProcessError)


def test_preload_initializer_and_unpickling_do_not_count_against_the_timeout(tmp_path, monkeypatch):
    class SlowToLoad:
        def __reduce__(self):
            return time.sleep, (0.6,)

    (tmp_path / "slow_preload.py").write_text("import os, time; time.sleep(0.6); SEEN = os.environ['EXTRA']")
    monkeypatch.syspath_prepend(tmp_path)
    options = {"preload": ["slow_preload"], "env": {"EXTRA": "yes"}}
    with PopenPoolExecutor(1, 0.5, time.sleep, (0.6,), **options) as pool:
        assert pool.submit(lambda _: sys.modules["slow_preload"].SEEN, SlowToLoad()).result() == "yes"


def test_recycling_by_uses_reruns_the_initializer(server):
    with PopenPoolExecutor(1, None, lambda v: setattr(sys, "mark", v), ("set",), 2) as pool:
        seen = [pool.submit(lambda: (os.getpid(), sys.mark)).result() for _ in range(4)]
    assert seen[0] == seen[1] != seen[2] == seen[3]
    assert {mark for _, mark in seen} == {"set"}


def test_recycling_by_memory(server):
    with PopenPoolExecutor(1, recycle_above_bytes=80 * MIB) as pool:
        first = pool.submit(os.getpid).result()
        assert pool.submit(lambda: setattr(sys, "leak", b"x" * (80 * MIB)) or os.getpid()).result() == first
        assert pool.submit(os.getpid).result() != first


def test_a_failing_initializer_fails_each_task(server):
    with PopenPoolExecutor(1, initializer=lambda: 1 / 0) as pool:
        for _ in range(2):
            with pytest.raises(ZeroDivisionError, match="initializer failed"):
                pool.submit(int).result()


def test_a_bad_preload_is_a_setup_error_with_the_output():
    with PopenPoolExecutor(2, preload=["no_such_module"]) as pool:
        for future in [pool.submit(int) for _ in range(4)]:
            with pytest.raises(SetupError, match="No module named 'no_such_module'"):
                future.result()


def test_cores_confine_workers(server):
    core = max(os.sched_getaffinity(0))
    with PopenPoolExecutor(cores=[core]) as pool:
        assert pool.submit(os.sched_getaffinity, 0).result() == {core}


def test_output_is_copied_to_streams_and_a_stalled_one_causes_no_timeout(server, tmp_path):
    errors = io.StringIO()
    with open(tmp_path / "out", "w") as file, PopenPoolExecutor(1, stdout=file, stderr=errors) as pool:
        pool.submit(lambda: (print("out"), print("err", file=sys.stderr))).result()
    assert ((tmp_path / "out").read_text(), errors.getvalue()) == ("out\n", "err\n")
    reader, writer = os.pipe()
    with open(reader), open(writer, "w"), PopenPoolExecutor(1, timeout=60, stdout=writer) as pool:
        assert pool.submit(print, "x" * MIB).result() is None


def test_shutdown_cancels_then_kill_ends_the_running_task(server, tmp_path, eventually):
    pool = PopenPoolExecutor(1)
    running = pool.submit(lambda: ((tmp_path / "begun").touch(), time.sleep(600)))
    waiting = pool.submit(int)
    eventually((tmp_path / "begun").exists)
    pool.shutdown(wait=False, cancel_futures=True)
    assert concurrent.futures.wait([waiting], 30).done == {waiting}
    assert waiting.cancelled()
    assert not running.done()
    pool.kill()
    assert isinstance(running.exception(0), WorkerDied)
    pool.shutdown()
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(int)


def test_a_dropped_pool_finishes_its_tasks_then_ends(server, eventually, gone):
    future = PopenPoolExecutor(1).submit(lambda: time.sleep(0.1) or os.getpid())
    gc.collect()
    eventually(lambda: gone(future.result()))


@pytest.mark.parametrize(
    "options",
    [
        {"max_workers": 0},
        {"timeout": -1},
        {"timeout": float("nan")},
        {"maximum_process_uses": 1.5},
        {"memory_limit_bytes": "1G"},
        {"cores": []},
        {"cores": [10**6]},
        {"env": {"THREADS": 1}},
        {"preload": [os]},
        {"stdout": "file.txt"},
    ],
    ids=str,
)
def test_bad_options_are_refused_at_once(options):
    with pytest.raises(InputError):
        PopenPoolExecutor(**options)


def test_preloaded_tvm_raises_its_own_errors_and_crashes_are_still_named():
    def bad_target():
        sys.modules["tvm"].target.Target({"kind": "no-such-kind"})

    with PopenPoolExecutor(1, preload=["tvm"]) as pool:
        with pytest.raises(ValueError, match="no-such-kind"):
            pool.submit(bad_target).result()
        assert pool.submit(lambda: ctypes.string_at(0)).exception().signal == signal.SIGSEGV
