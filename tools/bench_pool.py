"""How soon the pool gives its next result after a timeout or a crash, beside TVM's own pool.

Both pools have one worker, and the next task needs TVM. The clock starts when the worker fails (at its
deadline, or at the faulting instruction), so noticing and clearing up count too.
"""

import ctypes
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from benchkit import Report, arguments
from tunefarm.pool import PopenPoolExecutor

TIMEOUT_SECONDS = 0.5


def import_tvm() -> None:
    import tvm  # noqa: F401


def use_tvm() -> str:
    import tvm

    return str(tvm.__version__)


def hang(stamp: Path) -> None:
    stamp.write_text(repr(time.monotonic() + TIMEOUT_SECONDS))
    time.sleep(600)


def crash(stamp: Path) -> None:
    stamp.write_text(repr(time.monotonic()))
    ctypes.string_at(0)


def recovery_seconds(pool, fault, expected: type[Exception], stamp: Path) -> float:
    pool.submit(use_tvm).result()
    error = pool.submit(fault, stamp).exception()
    pool.submit(use_tvm).result()
    finished = time.monotonic()
    if not isinstance(error, expected):
        raise RuntimeError(f"Expected {expected.__name__} from {fault.__name__}, got {error!r}.")
    return finished - float(stamp.read_text())


def round_trip_seconds(pool, tasks: int) -> float:
    began = time.perf_counter()
    for number in range(tasks):
        pool.submit(abs, number).result()
    return (time.perf_counter() - began) / tasks


def main() -> None:
    quick = arguments(__doc__).parse_args().quick
    from tvm.support.popen_pool import PopenPoolExecutor as StockExecutor

    report = Report("pool")
    ours = PopenPoolExecutor(1, TIMEOUT_SECONDS, preload=["tvm"])
    stock = StockExecutor(1, TIMEOUT_SECONDS, initializer=import_tvm, stderr=subprocess.DEVNULL)

    def compare(measure, *parameters) -> list[float]:
        rounds = [[measure(pool, *parameters) for pool in (ours, stock)] for _ in range(3 if quick else 7)]
        return [statistics.median(times) for times in zip(*rounds, strict=True)]

    try:
        with tempfile.TemporaryDirectory() as folder:
            for event, fault, expected in [
                ("timeout", hang, TimeoutError),
                ("crash", crash, ChildProcessError),
            ]:
                mine, theirs = compare(recovery_seconds, fault, expected, Path(folder, "stamp"))
                detail = f"{mine * 1e3:.0f} ms against {theirs * 1e3:.0f} ms"
                report.figure(
                    f"First result after a {event}", theirs / mine, "x sooner", at_least=15, detail=detail
                )
        mine, theirs = compare(round_trip_seconds, 1000)
        report.figure(
            "Round trip of an empty task",
            mine * 1e6,
            "us",
            at_most=1000,
            detail=f"TVM: {theirs * 1e6:.0f} us",
        )
    finally:
        ours.shutdown()
        stock.shutdown()


if __name__ == "__main__":
    main()
