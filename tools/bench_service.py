"""What the HTTP service itself costs a request, beside the same calls on a Session in this process."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchkit import Report, arguments
from service_kit import RIVALS, Service, variant
from tunefarm import Log, Session

TARGET_MILLISECONDS = 15  # KCoral's published figure.


def milliseconds(call: Callable[..., object], *values: Any, **options: Any) -> float:
    began = time.perf_counter()
    call(*values, **options)
    return (time.perf_counter() - began) * 1e3


def main() -> None:
    count = 20 if arguments(__doc__).parse_args().quick else 200
    report, workload = Report("service"), RIVALS / "squares.py"
    with tempfile.TemporaryDirectory() as name:
        os.environ["TUNEFARM_CACHE_DIR"] = name
        logs = [Path(name, "http.jsonl"), Path(name, "python.jsonl")]
        with Service(workload, "--log", logs[0]) as service, Session(workload, logs[1]) as session:
            connection = service.connect()

            def post(**body: str) -> None:
                status, answer = service.ask("/v1/workloads/squares/candidates", body, connection)
                assert (status, answer["error_no"]) == (200, 0), answer

            def round_trips() -> list[list[float]]:
                """The two take turns, each with programs of its own, so that they share no build."""
                times: list[list[float]] = [[], []]
                for number in range(count):
                    for side, call in enumerate((post, session.measure)):
                        connection.close()  # The server drops one that has been idle for long.
                        times[side].append(milliseconds(call, source=variant("fast", 2 * number + side)))
                return times

            new, repeated = round_trips(), round_trips()
            connection.close()
        # What is left of a round trip without its building, checking and timing.
        over_http, in_python = (
            statistics.median(
                whole - trial.result.all_cost * 1e3
                for whole, trial in zip(times, Log(log).trials(), strict=True)
            )
            for times, log in zip(new, logs, strict=True)
        )
    known, known_in_python = map(statistics.median, repeated)
    detail = f"{known_in_python:.2g} ms in Python"
    report.figure("A request answered from the log", known, "ms", at_most=TARGET_MILLISECONDS, detail=detail)
    detail = f"{in_python:.3g} ms in Python; the whole round trip takes {statistics.median(new[0]):.0f} ms"
    label = "A new source, less its building and running"
    report.figure(label, over_http, "ms", at_most=TARGET_MILLISECONDS, detail=detail)


if __name__ == "__main__":
    main()
