"""Tunes each operator with default settings, exports it, and races the export against onnxruntime."""

import ctypes
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits
from tvm import te

from benchkit import TUNEFARM, Report, arguments
from tunefarm import Log
from tunefarm.apply.rebuild import Rebuilder
from tunefarm.kernels.toolchain import Toolchain
from vendor_operators import DEVELOPED, HELD_OUT, Operator, onnxruntime_call

TOOLS = Path(__file__).resolve().parent
SECONDS, QUICK_SECONDS = 45.0, 3.0
RACE_SECONDS = 2.5
SAMPLE_SECONDS = 0.002
PAUSE_SECONDS = 0.15  # One library's threads spin on after a call, and would slow the next library's.
TOLERANCE = 1e-4  # Of the largest answer.
WORKLOAD_FILE = """\
from pathlib import Path

import tvm
from tunefarm import TirKernel, Workload

path = Path(__file__)
workload = Workload(path.stem, TirKernel(tvm.ir.load_json(path.with_suffix(".json").read_text())))
"""

Call = Callable[[], object]


def run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{command} ended with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


def race(calls: dict[str, Call], threads: int, seconds: float = RACE_SECONDS) -> dict[str, float]:
    """The least time for a call of each, from short samples taken in turns."""
    least = dict.fromkeys(calls, math.inf)
    deadline, rounds = time.monotonic() + seconds * threads, 0
    while rounds < 5 or time.monotonic() < deadline:
        rounds += 1
        for name, call in calls.items():
            time.sleep(PAUSE_SECONDS if threads > 1 else 0)
            call()
            for _ in range(1 if threads == 1 else 8):
                count, began = max(int(SAMPLE_SECONDS / least[name]), 1), time.perf_counter()
                for _ in range(count):
                    call()
                least[name] = min(least[name], (time.perf_counter() - began) / count)
    return least


def aligned(shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(dtype).reshape(shape)


def drawn(tensor: Any, rng: np.random.Generator) -> NDArray[Any]:
    array = aligned(tuple(map(int, tensor.shape)), str(tensor.dtype))
    # With larger bytes, onnxruntime's sums of two products saturate on a CPU without VNNI.
    low = 0 if array.dtype.kind == "u" else -64
    is_float = array.dtype.kind == "f"
    array[...] = rng.standard_normal(array.shape) if is_float else rng.integers(low, low + 128, array.shape)
    return array


class Peak:
    """Calls that do an operator's arithmetic, or move its bytes, and nothing else."""

    def __init__(self, folder: Path) -> None:
        native = "-march=native" if os.uname().machine == "x86_64" else "-mcpu=native"
        flags = ["-O2", native, "-ffp-contract=fast", "-shared", "-fPIC"]
        run("cc", *flags, TOOLS / "kernels" / "peak.c", "-o", folder / "peak.so")
        self._library = ctypes.CDLL(str(folder / "peak.so"))

    def calls(self, operator: Operator, arrays: list[NDArray[Any]]) -> dict[str, Call]:
        source = aligned((sum(each.nbytes for each in arrays[:-1]),), "uint8")
        source[:] = 1  # Pages that were never written would all be one page.
        spans = [(each.ctypes, ctypes.c_int64(each.nbytes)) for each in (source, arrays[-1])]
        products = self._library["float_products" if arrays[0].dtype.kind == "f" else "byte_products"]
        turns = ctypes.c_int64(operator.multiply_adds // products(ctypes.c_int64(1)))
        return {
            "memory": partial(self._library.stream, *spans[0], *spans[1]),
            "arithmetic": partial(products, turns),
        }


def tuned(name: str, operator: Operator, seconds: float, threads: int, folder: Path) -> tuple[Path, Path]:
    """The exported winner, and the library of the run's first trial."""
    source, log, library = (folder / f"{name}{suffix}" for suffix in (".py", ".jsonl", ".so"))
    source.write_text(WORKLOAD_FILE)
    source.with_suffix(".json").write_text(tvm.ir.save_json(te.create_prim_func(operator.tensors())))
    run(*TUNEFARM, "tune", source, "--time", seconds, "--threads", threads, "--log", log)
    run(*TUNEFARM, "export", log, "--output", library)
    (info,), first = Log(log).workloads(), next(iter(Log(log).trials()))
    (scratch := folder / f"{name}-first").mkdir()
    return library, Rebuilder(info).order(first, as_timed=False).plan(Toolchain()).make(scratch)


def measure(name: str, operator: Operator, libraries: tuple[Path, Path], threads: int, peak: Peak) -> Any:
    """Every contender's least time. All read the same inputs and write the same output."""
    rng = np.random.default_rng(0)
    *inputs, output = arrays = [drawn(tensor, rng) for tensor in operator.tensors()]
    tensors = [tvm.runtime.from_dlpack(each) for each in arrays]
    modules = [tvm.runtime.load_module(str(each)) for each in libraries]
    calls: dict[str, Call] = {
        "onnxruntime": onnxruntime_call(operator, inputs, output, threads),
        "ours": partial(modules[0]["main"], *tensors),
        "first": partial(modules[1]["main"], *tensors),
    }
    if operator.blas:
        right = inputs[1].swapaxes(-1, -2) if operator.blas == "transposed" else inputs[1]
        calls["blas"] = partial(np.matmul, inputs[0], right, out=output)
    calls["onnxruntime"]()
    expected = output.copy()
    allowed = TOLERANCE * np.abs(expected).max() if expected.dtype.kind == "f" else 0
    for contender, call in calls.items():
        output[...] = 111
        call()
        np.testing.assert_allclose(output, expected, rtol=0, atol=allowed, err_msg=f"{name}: {contender}")
    with threadpool_limits(threads):
        return race(calls | (peak.calls(operator, arrays) if threads == 1 else {}), threads)


def details(times: dict[str, float], library: Path) -> str:
    exported, ours = json.loads(Path(f"{library}.json").read_text()), times["ours"]
    deployed = float(run(sys.executable, TOOLS / "time_export.py", library))
    notes = [f"{ours * 1e6:.1f} us against {times['onnxruntime'] * 1e6:.1f} us"]
    if "memory" in times:
        limit = max(("memory", "arithmetic"), key=times.__getitem__)
        notes.append(f"{times[limit] / ours:.0%} of the {limit} peak")
    notes.append(f"first trial {times['onnxruntime'] / times['first']:.2f} x")
    if "blas" in times:
        notes.append(f"{times['blas'] / ours:.2f} x NumPy's BLAS")
    caveats = exported.get("caveats")
    notes.append("checked" if exported["checked"] else "NOT CHECKED")
    notes.append(f"CAVEATS {caveats}" if caveats else "no caveat")
    notes.append(f"alone it takes {deployed / exported['seconds']:.2f} of its reported time")
    return "; ".join(notes)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--held-out", action="store_true", help="the operators that are kept for a last look")
    parser.add_argument("--only", action="append", metavar="NAME", help="just this operator; may be repeated")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="a new folder for the logs and exports")
    options = parser.parse_args()
    operators = HELD_OUT if options.held_out else DEVELOPED
    if unknown := set(options.only or ()) - set(operators):
        parser.error(f"There is no operator {min(unknown)!r}. Choose from: {', '.join(operators)}.")
    threads, seconds = options.threads, QUICK_SECONDS if options.quick else SECONDS
    os.environ["TVM_NUM_THREADS"] = str(threads)
    report = Report("vendor" + "_held_out" * options.held_out + f"_{threads}_threads" * (threads > 1))
    ratios = []
    with tempfile.TemporaryDirectory() as temporary:
        if options.keep:
            options.keep.mkdir(parents=True)
        folder = (options.keep or Path(temporary)).resolve()
        peak = Peak(folder)
        for name in dict.fromkeys(options.only or operators):
            libraries = tuned(name, operators[name], seconds, threads, folder)
            times = measure(name, operators[name], libraries, threads, peak)
            ratios.append(times["onnxruntime"] / times["ours"])
            report.figure(
                name, ratios[-1], "x onnxruntime", at_least=0.8, detail=details(times, libraries[0])
            )
    report.figure("geometric mean", statistics.geometric_mean(ratios), "x onnxruntime", at_least=1.1)
    one = [aligned((1,), "float32") for _ in range(2)]
    empty = onnxruntime_call(Operator(((1,),), lambda x: x, "Relu"), one[:1], one[1])
    report.figure("onnxruntime's call on one element", race({"": empty}, 1, 0.1)[""] * 1e6, "us")


if __name__ == "__main__":
    main()
