"""The store: a second model that shares kernels with the first, tuned with a third of the trials."""

import itertools
import runpy
import statistics
import tempfile
from pathlib import Path

import onnx

from benchkit import Report, arguments
from tunefarm import tune_model

Graph = runpy.run_path(str(Path(__file__).resolve().parents[1] / "configs/models/write_models.py"))["Graph"]
ROWS = 48


def perceptron(path, *widths):
    graph, x = Graph(ROWS, widths[0]), "x"
    for inner, outer in itertools.pairwise(widths):
        x = graph.node("Relu", graph.dense(x, inner, outer))
    onnx.save(graph.model(x, ROWS, widths[-1]), path)
    return path


def main():
    trials, seeds = (48, range(1)) if arguments(__doc__).parse_args().quick else (96, range(3))
    report, runs = Report("store"), []
    with tempfile.TemporaryDirectory() as name:
        first = perceptron(Path(name, "first.onnx"), 200, 720, 360, 200)
        second = perceptron(Path(name, "second.onnx"), 360, 200, 720, 360, 40)
        for seed in seeds:
            store = Path(name, f"store{seed}")
            tune_model(first, trials=trials, seed=seed, store=store)
            # Each speed-up is over the same analytic choices, in paired rounds.
            options = [(trials // 3, store), (trials, "off"), (trials // 3, "off")]
            runs.append([tune_model(second, trials=n, seed=seed + 100, store=s).speedup for n, s in options])
    warm, cold, short = map(statistics.median, zip(*runs, strict=True))
    detail = f"speed-ups {warm:.3f} and {cold:.3f}; a third with no store gives {short:.3f}"
    report.figure(
        "a third of the trials with the store, over all without", warm / cold, at_least=0.98, detail=detail
    )


if __name__ == "__main__":
    main()
