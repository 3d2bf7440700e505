"""A convolutional network and a transformer block: latency untuned, tuned and under onnxruntime.

All three are timed in the same paired rounds on one leased core, and must give onnxruntime's outputs.
"""

import os
import runpy
import tempfile
import time
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
import onnx

from benchkit import Report, arguments
from tunefarm import LocalRunner
from tunefarm.checking.problem import Checking, describe_arguments
from tunefarm.kernels.spec import COMPILER_PRELOAD, WORKER_ENVIRONMENT
from tunefarm.kernels.toolchain import Toolchain
from tunefarm.models.end_to_end import latencies, maker_of
from tunefarm.models.tuning import tune_model
from tunefarm.models.worker import load_network
from tunefarm.pool import ForkServer

MODELS = runpy.run_path(str(Path(__file__).resolve().parents[1] / "configs/models/write_models.py"))
SEARCH_SECONDS = {"convnet": 30, "transformer": 50}
THREADS = 1
TOLERANCE = 1e-4


def under_onnxruntime(path: str):
    import onnxruntime

    options = onnxruntime.SessionOptions()  # With all of its graph optimisations, as by default.
    options.intra_op_num_threads, options.inter_op_num_threads = THREADS, 1
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda x: session.run(None, {"x": x})


def measure(report: Report, name: str, budget: dict[str, int], folder: Path) -> None:
    model, path, library = MODELS[name](), str(folder / f"{name}.onnx"), folder / f"{name}.so"
    onnx.save(model, path)
    began = time.monotonic()
    result = tune_model(path, threads=THREADS, output=library, **budget)
    applied = sum(task.applied for task in result.tasks)
    detail = f"{result.trials} trials; {applied} of {len(result.tasks)} tasks got a tuned schedule"
    report.figure(f"{name}: tuning and compiling", time.monotonic() - began, "s", detail=detail)

    network = load_network(path, {}, result.target, Toolchain())
    x = np.random.default_rng(1).uniform(-1, 1, network.problem.arguments[0].shape).astype("float32")
    checking = Checking(reference=under_onnxruntime(path), rtol=TOLERANCE, may_return=True)
    described, blobs = describe_arguments([x], checking)
    makers = {
        "untuned": maker_of(network.library),
        "tuned": maker_of(library.read_bytes()),
        "onnxruntime": partial(under_onnxruntime, path),
    }
    with LocalRunner() as runner:
        timed = latencies(
            runner, msgspec.structs.replace(network.problem, arguments=described), blobs, makers
        )
    for label in makers:
        matched = "" if label == "onnxruntime" else f"matches onnxruntime within {TOLERANCE:g}"
        report.figure(f"{name}: {label}", timed[label].seconds * 1e6, "us", detail=matched)
    for rival in ("untuned", "onnxruntime"):
        report.figure(
            f"{name}: {rival} time / tuned time", timed[rival].seconds / timed["tuned"].seconds, "x"
        )


def main() -> None:
    quick = arguments(__doc__).parse_args().quick
    report = Report("models")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TUNEFARM_CACHE_DIR"] = str(Path(folder, "cache"))
        with ForkServer.shared(COMPILER_PRELOAD, WORKER_ENVIRONMENT):
            for name, seconds in SEARCH_SECONDS.items():
                measure(report, name, {"trials": 4} if quick else {"time": seconds}, Path(folder))


if __name__ == "__main__":
    main()
