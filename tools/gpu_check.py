"""Tries the CUDA path on a real GPU, and writes one report. The steps' limits add up to under ten minutes."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchkit import RESULTS, TUNEFARM
from tunefarm import SetupError
from tunefarm.device.accelerator_worker import list_devices

ROOT = Path(__file__).resolve().parents[1]
EVENT_LOOP = [sys.executable, ROOT / "tools/gpu_event_loop.py"]
REPORT = RESULTS / "gpu-check.md"
MATMUL_N, SAXPY_N = 1024, 1 << 24
AGREEMENT = 0.1


class Steps:
    """A step that fails is reported, and the rest still run."""

    def __init__(self, folder):
        self.folder, self.lines, self.failed = folder, [], False

    def say(self, line):
        print(line, flush=True)
        self.lines.append(line)
        RESULTS.mkdir(exist_ok=True)
        REPORT.write_text("\n".join(self.lines) + "\n")

    def run(self, name, command, seconds, optional=False):
        """The command's output, or None."""
        try:
            done = subprocess.run(
                list(map(str, command)), cwd=self.folder, capture_output=True, text=True, timeout=seconds
            )
            if not done.returncode:
                return done.stdout
            trouble = (done.stdout + done.stderr)[-6000:]
        except subprocess.TimeoutExpired:
            trouble = f"Still running after {seconds} s."
        self.failed |= not optional
        self.say(
            f"- {name}: {'not available' if optional else 'FAILED'}\n\n```text\n{trouble.strip()}\n```\n"
        )
        return None

    def tune(self, name, workload, seconds, *scalars):
        """Gives the winner's seconds, once they have been set beside a plain event loop's."""
        log, library = f"{name}.jsonl", self.folder / f"{name}.so"
        command = [
            *TUNEFARM,
            "tune",
            *workload,
            "--target",
            "cuda",
            "--time",
            seconds,
            "--log",
            log,
            "--json",
        ]
        if not (output := self.run(f"Tuning {name}", command, seconds + 50)):
            return None
        summary = json.loads(output)
        best = summary["best"]
        self.failed |= not best["checked"]
        self.say(
            f"- {name}: {best['seconds'] * 1e6:.1f} us, {'checked' if best['checked'] else 'NOT CHECKED'}. "
            f"Trials by error number: {summary['errors']}"
        )
        if self.run(f"Exporting {name}", [*TUNEFARM, "export", log, "-o", library], 35) is not None and (
            plain := self.run(f"The event loop on {name}", [*EVENT_LOOP, library, *scalars], 15)
        ):
            ratio = best["seconds"] / float(plain)
            self.failed |= (differs := abs(ratio - 1) > AGREEMENT)
            self.say(f"- {name}: our time is {ratio:.3f} of a plain event loop's{': FAILED' * differs}")
        return best["seconds"]


def main():
    try:
        devices = list_devices("cuda")
    except SetupError as error:
        raise SystemExit(str(error)) from None
    with tempfile.TemporaryDirectory() as folder:
        steps = Steps(Path(folder))
        steps.say(f"# GPU check\n\nOn {devices[0]}.\n")
        tests = [sys.executable, "-m", "pytest", "-q", ROOT / "tests/python/accelerators/test_on_a_gpu.py"]
        if output := steps.run("The GPU tests", tests, 200):
            steps.say(f"- The GPU tests: {output.splitlines()[-1]}")
        saxpy = [ROOT / "configs/workloads/saxpy_cuda.py", "--size", f"n={SAXPY_N}"]
        steps.tune("saxpy", saxpy, 40, 1.5, SAXPY_N)
        ours = steps.tune("matmul", ["matmul", "--size", f"n={MATMUL_N}"], 120)
        if (theirs := steps.run("cuBLAS", [*EVENT_LOOP, "cublas", MATMUL_N], 20, optional=True)) and ours:
            steps.say(
                f"- cuBLAS: {float(theirs) * 1e6:.1f} us. Ours takes {ours / float(theirs):.2f} of that."
            )
    print(f"The report is in {REPORT}.")
    return int(steps.failed)


if __name__ == "__main__":
    sys.exit(main())
