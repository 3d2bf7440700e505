"""One library for a range of sizes, raced against onnxruntime and OpenVINO on the same dynamic model.

All run in float32 on one thread, from NumPy to NumPy, in alternating calls at seeded sizes, by CPU time.
The quick form uses the small example and no search. --full tunes MiniLM, ResNet-50 and distilgpt2 for 180 s
each, and needs torch and transformers to export them.
"""

import os
import random
import re
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

import public_models
from bench_models import EXAMPLES, TOLERANCE, tuned, under_openvino
from benchkit import Report, arguments
from tunefarm import load_model
from tunefarm.device.cores import for_timing, physical_cores, usable_cores
from tunefarm.models.onnx_runtime import under_onnxruntime

SIZES = {
    "encoder": ["tokens=1..256"],
    "minilm": ["batch_size=1..16", "sequence_length=1..256"],
    "resnet50": ["batch_size=1..8", "height=64..512", "width=64..512"],
    "distilgpt2": ["sequence_length=1..64", "past_sequence_length=0..255"],
}
PROMPT = [464, 3139, 286, 4881, 318, 6342, 11, 290]
NEW_TOKENS = 64


def traffic(name: str, rng: random.Random) -> tuple[list[tuple[int, ...]], list[tuple[int, ...]]]:
    """The shapes of a usual mix of calls, and some at the edges of the range."""
    if name == "resnet50":
        mix = [
            (rng.choice([1, 1, 1, 2, 4]), 3, rng.randint(128, 320), rng.randint(128, 320)) for _ in range(10)
        ]
        return mix, [(1, 3, 64, 64), (1, 3, 224, 224), (8, 3, 97, 65), (1, 3, 512, 512)]
    lengths = [min(max(round(rng.lognormvariate(2.9, 0.7)), 1), 256) for _ in range(24)]
    if name == "encoder":
        return [(each, 128) for each in lengths], [(1, 128), (64, 128), (256, 128)]
    edges = [(1, 1), (1, 2), (1, 5), (16, 1), (1, 129), (1, 256), (16, 256)]
    return [(rng.choice([1, 1, 1, 1, 2, 4, 8]), each) for each in lengths], edges


def inputs_of(name: str, shape: tuple[int, ...]) -> list[np.ndarray]:
    rng = np.random.default_rng(shape)
    if name == "minilm":
        return [rng.integers(1000, 30000, shape), np.ones(shape, "int64"), np.zeros(shape, "int64")]
    return [rng.standard_normal(shape, "float32")]


def medians(calls: dict, seconds: float) -> dict[str, float]:
    """The first call of each turn takes the caches back, and lets a peer prepare for the shape."""
    times, deadline = {name: [] for name in calls}, time.monotonic() + seconds
    while len(times["ours"]) < 3 or time.monotonic() < deadline:
        for name, call in calls.items():
            call()
            began = time.process_time()
            call()
            times[name].append(time.process_time() - began)
    return {name: statistics.median(each) for name, each in times.items()}


def lead(times: dict[str, float]) -> float:
    return min(seconds for name, seconds in times.items() if name != "ours") / times["ours"]


def in_ms(times: dict[str, float]) -> str:
    return ", ".join(f"{name} {seconds * 1e3:.4g} ms" for name, seconds in times.items())


def race(report: Report, name: str, models: dict, seconds: float, seed: int) -> None:
    (mix, edges), timed, error = traffic(name, random.Random(seed)), {}, 0.0
    for shape in sorted({*mix, *edges}):
        arrays = inputs_of(name, shape)
        got, wanted = (models[each](*arrays)[0] for each in ("ours", "onnxruntime"))
        error = max(error, float(np.linalg.norm(got - wanted) / np.linalg.norm(wanted)))
        timed[shape] = medians(
            {who: lambda f=f, given=arrays: f(*given) for who, f in models.items()}, seconds
        )
        print(f"  {list(shape)}: {lead(timed[shape]):.2f} x  ({in_ms(timed[shape])})", flush=True)
    total = {who: sum(timed[shape][who] for shape in mix) for who in models}
    worst = min(timed, key=lambda shape: lead(timed[shape]))
    report.figure(
        f"{name}: speed on the mix over the better peer's",
        lead(total),
        "x",
        at_least=1.15,
        detail=in_ms(total),
    )
    report.figure(
        f"{name}: at its worst size", lead(timed[worst]), "x", at_least=0.95, detail=str(list(worst))
    )
    report.figure(f"{name}: error in relative norm", error, at_most=TOLERANCE)


def generated(model) -> list[int]:
    tokens, new, cache = list(PROMPT), PROMPT, [np.zeros((1, 12, 0, 64), "float32")] * 12
    for _ in range(NEW_TOKENS):
        positions = np.arange(len(tokens) - len(new), len(tokens))[None]
        logits, *cache = model(np.array([new]), np.ones((1, len(tokens)), "int64"), positions, *cache)
        tokens += (new := [int(logits[0, -1].argmax())])
    return tokens


def generate(report: Report, name: str, models: dict) -> None:
    differing = sum(
        a != b for a, b in zip(generated(models["ours"]), generated(models["onnxruntime"]), strict=True)
    )
    times = medians({who: lambda f=f: generated(f) for who, f in models.items()}, 0)
    report.figure(f"{name}: tokens that differ from onnxruntime's", differing, at_most=0)
    report.figure(f"{name}: speed over the better peer's", lead(times), "x", at_least=1, detail=in_ms(times))


def from_c(report: Report, library: Path) -> None:
    source, program = Path(__file__).parents[1] / "configs/models/embed.c", library.with_name("embed")
    subprocess.run(
        ["cc", "-O2", f"-I{library.parent}", source, library, "-lpthread", "-o", program], check=True
    )
    text = f"{' '.join(map(str, range(1000, 1024)))}\n" * 400

    def rate(threads: int) -> float:
        done = subprocess.run([program, str(threads)], input=text, text=True, capture_output=True, check=True)
        return float(re.match(r"[\d.]+", done.stderr)[0])

    ratio = statistics.median(rate(2) / rate(1) for _ in range(5))
    report.figure("minilm from C: calls of two threads over those of one", ratio, "x", at_least=1.8)


def portable(report: Report, name: str, path: Path, sizes: list[str]) -> None:
    """Both have the analytic kernels."""
    models, arrays = {}, inputs_of(name, traffic(name, random.Random(0))[1][-2])
    for who, options in (("ours", ["--portable"]), ("default", [])):
        with tempfile.TemporaryDirectory() as folder:
            models[who] = load_model(tuned(path, [*sizes, "--trials", "0", *options], Path(folder))[0])
    times = medians({who: lambda f=f: f(*arrays) for who, f in models.items()}, 3)
    report.figure(f"{name}: a portable library's speed over the default's", lead(times), "x", at_least=0.98)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--models", nargs="+", choices=SIZES)
    parser.add_argument("--time", type=float, default=180, help="0 gives the analytic choices")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--folder", type=Path, help="keeps the models and libraries, and uses those that it has"
    )
    given, report, cores = parser.parse_args(), Report("model-ranges"), os.sched_getaffinity(0)
    budget = ["--time", str(given.time)] if given.full and given.time else ["--trials", "0"]
    for name in given.models or (list(SIZES)[1:] if given.full else ["encoder"]):
        with tempfile.TemporaryDirectory() as scratch:
            path = (folder := (given.folder or Path(scratch)).resolve()) / f"{name}.onnx"
            if name == "encoder":
                onnx.save(EXAMPLES[name](), path)
            elif not path.exists():
                getattr(public_models, name)(path)
            sizes = [word for each in SIZES[name] for word in ("--size", each)]
            if not (library := path.with_suffix(".so")).exists():
                report.figure(f"{name}: the command's time", tuned(path, [*sizes, *budget], folder)[2], "s")
            report.figure(
                f"{name}: library over model",
                library.stat().st_size / path.stat().st_size,
                "x",
                at_most=None if name == "encoder" else 1.2,
            )
            if name == "minilm":
                from_c(report, library)
            if name in ("encoder", "minilm"):
                portable(report, name, path, sizes)
            os.sched_setaffinity(0, for_timing(physical_cores(usable_cores()))[:1])
            models = {"ours": load_model(library), "onnxruntime": under_onnxruntime(str(path))}
            models["OpenVINO"] = under_openvino(path)
            if name == "distilgpt2":
                generate(report, name, models)
            else:
                race(report, name, models, 0.5 if given.full else 0.1, given.seed)
            os.sched_setaffinity(0, cores)


if __name__ == "__main__":
    main()
