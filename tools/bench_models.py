"""Public models: `tunefarm tune MODEL` with default settings, against onnxruntime and OpenVINO.

All take and return NumPy arrays, in float32, in alternating calls on the same cores. The quick form uses
the two small examples and no search. --full needs torch and transformers to export the models.
"""

import contextlib
import json
import os
import runpy
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import onnx
import psutil

import public_models
from benchkit import TUNEFARM, Peak, Report, arguments, openvino_request
from tunefarm import load_model
from tunefarm.device.cores import for_timing, physical_cores, usable_cores
from tunefarm.models.onnx_runtime import under_onnxruntime

EXAMPLES = runpy.run_path(str(Path(__file__).resolve().parents[1] / "configs/models/write_models.py"))
SIZES = {
    "distilbert": ["batch_size=1", "sequence_length=128"],
    "distilgpt2_prompt": ["batch_size=1", "sequence_length=64"],
    "resnet50": ["batch_size=1", "height=224", "width=224"],
    "whisper_encoder": [],
    "minilm_quantized": ["batch_size=1", "sequence_length=128"],
    "minilm": ["batch_size=1", "sequence_length=128"],
}
TOLERANCE = 1e-4
RACE_SECONDS = 6.0
PAUSE_SECONDS = 0.1  # Until a rival's threads have stopped spinning.


def located(name: str, folder: Path) -> Path:
    if name.endswith(".onnx"):
        return Path(name)
    if not (path := folder / f"{name}.onnx").exists():
        if name in SIZES:
            getattr(public_models, name)(path)
        else:
            onnx.save(EXAMPLES[name](), path)
    return path


def under_openvino(path: Path, threads: int = 1, shapes: dict | None = None):
    request = openvino_request(str(path), threads, shapes)[1]
    return lambda *arrays: list(request.infer(list(arrays), share_inputs=True).values())


def tuned(path: Path, options: list[str], folder: Path) -> tuple[Path, dict, float, float]:
    """The library, the command's summary, its seconds, and the most bytes that its processes held."""
    library, summary = folder / f"{path.stem}.so", folder / "summary.json"
    command = [*TUNEFARM, "tune", path, *options, "--output", library, "--log", folder / f"{path.stem}.jsonl"]
    began, peak = time.monotonic(), 0
    with summary.open("w") as out, psutil.Popen([*map(str, command), "--json"], stdout=out) as process:
        while process.poll() is None:
            held = 0
            with contextlib.suppress(psutil.Error):
                held = sum(each.memory_full_info().pss for each in [process, *process.children(True)])
            peak = max(peak, held)
            with contextlib.suppress(psutil.TimeoutExpired):
                process.wait(1)
    if not library.exists():
        raise subprocess.CalledProcessError(process.returncode, command)
    return library, json.loads(summary.read_text()), time.monotonic() - began, peak


def race(
    libraries: dict[str, Path], path: Path, threads: int, seconds: float, flops: float
) -> tuple[dict, float]:
    """Each one's times, round by round, and our error in relative norm. "peak" does only the arithmetic."""
    os.sched_setaffinity(0, for_timing(physical_cores(usable_cores()))[:threads])
    models, rng = {name: load_model(each) for name, each in libraries.items()}, np.random.default_rng(1)
    inputs, tokens = models["ours"].inputs, {"input_ids": (1000, 30000), "token_type_ids": (0, 2)}
    arrays = [
        (rng.integers(*tokens.get(name, (1, 2)), shape) if "int" in dtype else rng.normal(size=shape)).astype(
            dtype
        )
        for name, (dtype, shape) in inputs.items()
    ]
    models["onnxruntime"] = under_onnxruntime(str(path), threads)
    models["OpenVINO"] = under_openvino(
        path, threads, {name: list(shape) for name, (_, shape) in inputs.items()}
    )
    pairs = zip(models["ours"](*arrays), models["onnxruntime"](*arrays), strict=True)
    error = max(float(np.linalg.norm(got - wanted) / np.linalg.norm(wanted)) for got, wanted in pairs)
    arithmetic = Peak(libraries["ours"].parent).arithmetic(flops / 2 / threads, "quantized" not in path.name)
    models["peak"] = lambda *_: arithmetic()
    times, deadline = {name: [] for name in models}, time.monotonic() + seconds
    while len(times["ours"]) < 7 or time.monotonic() < deadline:
        for name, model in models.items():
            time.sleep(PAUSE_SECONDS if threads > 1 else 0)
            model(*arrays)
            began = time.perf_counter()
            model(*arrays)
            times[name].append(time.perf_counter() - began)
    return times, error


def raced(*given) -> tuple[dict, float]:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:  # A thread pool is sized only once.
        return process.submit(race, *given).result()


def measure(report: Report, name: str, path: Path, given, budget: list[str], folder: Path) -> float:
    options = [word for each in SIZES.get(name, []) for word in ("--size", each)]
    options += ["--threads", str(given.threads)]
    library, summary, seconds, peak = tuned(path, [*options, *budget], folder)
    libraries = {"ours": library}
    if given.against_time:
        (longer := folder / "longer").mkdir()
        libraries["longer"] = tuned(path, [*options, "--time", str(given.against_time)], longer)[0]
    flops = sum(each["weight"] * each["flops"] for each in summary["tasks"])
    times, error = raced(libraries, path, given.threads, RACE_SECONDS if given.full else 1.0, flops)
    over = {who: statistics.median(np.divide(each, times["ours"])) for who, each in times.items()}
    ratio = min(over["onnxruntime"], over["OpenVINO"])
    detail = ", ".join(f"{who} {statistics.median(each) * 1e3:.3g} ms" for who, each in times.items())
    detail += f"; {over['peak']:.0%} of the peak; the search gained {summary['speedup']:.3f} x"
    report.figure(f"{name}: speed over the better peer's", ratio, "x", at_least=1.1, detail=detail)
    report.figure(
        f"{name}: the command's time", seconds, "s", detail=f"{summary['trials']} trials, {peak / 1e9:.1f} GB"
    )
    if given.against_time:
        report.figure(f"{name}: speed over that of the longer search", over["longer"], "x", at_least=0.99)
    # One rounding that falls the other way changes every later one, in onnxruntime on another CPU too.
    report.figure(
        f"{name}: error in relative norm", error, at_most=None if "quantized" in name else TOLERANCE
    )
    return ratio


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--models", nargs="+", help=f"{', '.join(SIZES)}, or files")
    parser.add_argument("--trials", type=int, help="0 gives the analytic choices")
    parser.add_argument("--against-time", type=float, help="also races the library of a search this long")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--folder", type=Path, help="keeps the models, and uses those that it has")
    given = parser.parse_args()
    trials = given.trials if given.full or given.trials is not None else 0
    budget = [] if trials is None else ["--trials", str(trials)]
    names = given.models or (list(SIZES)[:-1] if given.full else ["convnet", "transformer"])
    report, ratios = Report(f"models{''.join(budget)[1:]}-threads-{given.threads}"), []
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["TUNEFARM_CACHE_DIR"] = str((folder := Path(scratch)) / "cache")
            ratios.append(measure(report, name, located(name, given.folder or folder), given, budget, folder))
    report.figure(
        "geometric mean", statistics.geometric_mean(ratios), "x", at_least=1.3 if given.threads == 1 else None
    )


if __name__ == "__main__":
    main()
