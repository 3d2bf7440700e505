"""Real models: `tunefarm tune MODEL --time 300 --output lib.so`, raced against onnxruntime.

Both sides take and return NumPy arrays, in alternating calls on the same cores. onnxruntime keeps its default
optimizations. The quick form uses the two small examples and no search; --full takes about 17 minutes.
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
from onnx import numpy_helper

from benchkit import TUNEFARM, Report, arguments
from tunefarm import load_model
from tunefarm.device.cores import for_timing, physical_cores, usable_cores
from tunefarm.models.onnx_runtime import under_onnxruntime

EXAMPLES = runpy.run_path(str(Path(__file__).resolve().parents[1] / "configs/models/write_models.py"))
LIGHT = Path(onnx.__file__).parent / "backend/test/data/light"
MINILM = {"minilm": "onnx/model.onnx", "minilm-quantized": "onnx/model_quantized.onnx"}
TOLERANCE = 1e-4
RACE_SECONDS = 5.0


def located(name: str, folder: Path, cache: str | None) -> tuple[Path, list[str]]:
    """The model's file, and the options that fix its sizes."""
    if name in MINILM:
        sizes = ["--size", "batch_size=1", "--size", "sequence_length=128"]
        if cache and Path(cache, MINILM[name]).exists():
            return Path(cache, MINILM[name]), sizes
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", MINILM[name], local_dir=cache)), sizes
    if name in ("convnet", "transformer"):
        onnx.save(EXAMPLES[name](), path := folder / f"{name}.onnx")
        return path, []
    return (Path(name) if name.endswith(".onnx") else LIGHT / f"light_{name}.onnx"), []


def with_random_weights(path: Path, folder: Path) -> Path:
    """The light models fill each weight with one number, so their outputs would hide almost any mistake."""
    model, rng = onnx.load(path), np.random.default_rng(0)
    graph = model.graph
    shapes = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
    positive = {
        name for node in graph.node if node.op_type == "BatchNormalization" for name in node.input[1::3]
    }
    for node in [each for each in graph.node if each.op_type == "ConstantOfShape"]:
        shape, name = shapes[node.input[0]], node.output[0]
        values = rng.standard_normal(shape, "float32") * (
            np.prod(shape[1:]) ** -0.5 if len(shape) > 1 else 0.1
        )
        values = rng.uniform(0.5, 1.5, shape) if name in positive else values
        graph.initializer.append(numpy_helper.from_array(values.astype("float32"), name))
        graph.node.remove(node)
    model.ir_version = max(model.ir_version, 4)  # From then on, an initializer need not be an input.
    onnx.save(model, changed := folder / f"random_{path.name}")
    return changed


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


def race(library: Path, path: Path, threads: int, seconds: float) -> tuple[float, float, float, float]:
    """Our median time, onnxruntime's, the median of their ratios, and the error in relative norm."""
    os.sched_setaffinity(0, for_timing(physical_cores(usable_cores()))[:threads])
    ours, theirs, rng = load_model(library), under_onnxruntime(str(path), threads), np.random.default_rng(1)
    tokens = {"input_ids": (1000, 30000), "token_type_ids": (0, 2)}
    arrays = [
        (rng.integers(*tokens.get(name, (1, 2)), shape) if "int" in dtype else rng.normal(size=shape)).astype(
            dtype
        )
        for name, (dtype, shape) in ours.inputs.items()
    ]
    pairs = zip(ours(*arrays), theirs(*arrays), strict=True)
    error = max(float(np.linalg.norm(got - wanted) / np.linalg.norm(wanted)) for got, wanted in pairs)
    times, deadline = ([], []), time.monotonic() + seconds
    while len(times[0]) < 3 or time.monotonic() < deadline:
        for model, own in zip((ours, theirs), times, strict=True):
            time.sleep(0.1 if threads > 1 else 0)  # Until the rival's threads have stopped spinning.
            model(*arrays)
            began = time.perf_counter()
            model(*arrays)
            own.append(time.perf_counter() - began)
    ratio = statistics.median(b / a for a, b in zip(*times, strict=True))
    return statistics.median(times[0]), statistics.median(times[1]), ratio, error


def raced(*given) -> tuple[float, float, float, float]:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:  # A thread pool is sized only once.
        return process.submit(race, *given).result()


def measure(report: Report, name: str, given, budget: list[str], folder: Path) -> float:
    path, sizes = located(name, folder, given.minilm_folder)
    library, summary, seconds, peak = tuned(path, [*sizes, *budget, "--threads", str(given.threads)], folder)
    ours, theirs, ratio, error = raced(library, path, given.threads, RACE_SECONDS if given.full else 1.0)
    detail = (
        f"{ours * 1e3:.3g} ms against {theirs * 1e3:.3g} ms; the search gained {summary['speedup']:.3f} x"
    )
    report.figure(f"{name}: speed over onnxruntime's", ratio, "x", at_least=0.9, detail=detail)
    report.figure(
        f"{name}: the command's time", seconds, "s", at_most=330, detail=f"{summary['trials']} trials"
    )
    report.figure(f"{name}: its memory", peak / 1e9, "GB", at_most=4)
    if path.parent == LIGHT:
        path = with_random_weights(path, folder)
        error = raced(tuned(path, ["--trials", "0"], folder)[0], path, 1, 0)[-1]
    # One rounding that falls the other way changes every later one, in onnxruntime on another CPU too.
    report.figure(
        f"{name}: error in relative norm", error, at_most=None if "quantized" in name else TOLERANCE
    )
    return ratio


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--models", nargs="+", help="minilm, minilm-quantized, onnx's light models, or files")
    parser.add_argument("--trials", type=int, help="in place of --time; 0 gives the analytic choices")
    parser.add_argument("--time", type=float, default=300)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--minilm-folder", help="where MiniLM's repository is, or is to be downloaded")
    given = parser.parse_args()
    trials = given.trials if given.full or given.trials is not None else 0
    budget = ["--time", str(given.time)] if trials is None else ["--trials", str(trials)]
    names = given.models or ([*MINILM, "resnet50"] if given.full else ["convnet", "transformer"])
    report, ratios = Report(f"models{budget[0][1:]}-{budget[1]}-threads-{given.threads}"), []
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["TUNEFARM_CACHE_DIR"] = str(Path(folder, "cache"))
            ratios.append(measure(report, name, given, budget, Path(folder)))
    report.figure("geometric mean", statistics.geometric_mean(ratios), "x", at_least=1.1)


if __name__ == "__main__":
    main()
