"""How throughput grows with the farm: real device servers whose kernel sleeps instead of computing."""

import os
import tempfile
import time
from pathlib import Path

from bare_jobs import measure_jobs
from benchkit import Report, arguments
from drill_kit import SLEEP, build_jobs
from tunefarm import RPCRunner
from tunefarm.cli.local_farm import LocalFarm
from tunefarm.kernels.task import Job

SLEEP_MILLISECONDS = 500  # A candidate is three calls: checked, timed, and checked again.


def throughput(job: Job, devices: int, each: int, folder: str) -> float:
    with LocalFarm(0) as farm, RPCRunner(farm.key, farm.host, farm.port, number=1) as runner:
        for _ in range(devices):
            # Each stands for a board of its own, so it must not wait for the others' core leases.
            os.environ["TUNEFARM_LOCK_DIR"] = tempfile.mkdtemp(dir=folder)
            farm.add_device()
        measure_jobs(runner, [job] * 3 * devices)  # Opens every session.
        began = time.perf_counter()
        results = measure_jobs(runner, [job] * each * devices)
        seconds = time.perf_counter() - began
    assert all(result.ok for result in results)
    return len(results) / seconds


def main() -> None:
    quick = arguments(__doc__).parse_args().quick
    devices, each = (8, 5) if quick else (32, 10)
    report = Report("farm_scaling")
    with tempfile.TemporaryDirectory() as folder:
        job = build_jobs(Path(folder), SLEEP_MILLISECONDS)[SLEEP]
        one, many = (throughput(job, count, each, folder) for count in (1, devices))
    detail = f"{many:.2f} against {one:.2f} candidates a second; a call sleeps {SLEEP_MILLISECONDS} ms"
    report.figure(
        f"{devices} devices against one", many / one, "x", at_least=None if quick else 25, detail=detail
    )


if __name__ == "__main__":
    main()
