"""How benchmarks report: each figure beside its target, on the terminal and in bench-results/."""

import argparse
import ctypes
import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

RESULTS = Path(__file__).resolve().parents[1] / "bench-results"
TUNEFARM = [sys.executable, "-m", "tunefarm"]
# No run learns from another. A benchmark of the store names one of its own.
os.environ["TUNEFARM_STORE"] = "off"


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--quick", action="store_true", help="a smaller run, of two minutes at most")
    form.add_argument("--full", action="store_true", help="the long form")
    return parser


class Report:
    """Prints figures as they come and keeps them in bench-results/NAME.json."""

    def __init__(self, name: str) -> None:
        name += "-quick" if "--quick" in sys.argv else ""  # Its figures are not those of the full form.
        self._path = RESULTS / f"{name}.json"
        self._figures: list[dict[str, object]] = []
        print(f"== {name}", flush=True)

    def figure(
        self,
        label: str,
        value: float,
        unit: str = "",
        *,
        at_least: float | None = None,
        at_most: float | None = None,
        detail: str = "",
    ) -> None:
        verdict = ""
        if at_least is not None:
            verdict = f"at least {at_least:g}: {'met' if value >= at_least else 'MISSED'}"
        if at_most is not None:
            verdict = f"at most {at_most:g}: {'met' if value <= at_most else 'MISSED'}"
        notes = "; ".join(filter(None, [verdict, detail]))
        print(f"{label}: {value:.4g} {unit}".rstrip() + (f"  ({notes})" if notes else ""), flush=True)
        self._figures.append({"label": label, "value": float(value), "unit": unit, "notes": notes})
        RESULTS.mkdir(exist_ok=True)
        self._path.write_text(json.dumps(self._figures, indent=1))


class Peak:
    """Calls that do some arithmetic, or move some bytes, and nothing else."""

    def __init__(self, folder: Path) -> None:
        native = "-march=native" if os.uname().machine == "x86_64" else "-mcpu=native"
        flags = ["-O2", native, "-ffp-contract=fast", "-shared", "-fPIC"]
        source = Path(__file__).with_name("kernels") / "peak.c"
        if not (folder / "peak.so").exists():
            subprocess.run(["cc", *flags, source, "-o", folder / "peak.so"], check=True)
        self._library = ctypes.CDLL(str(folder / "peak.so"))

    def arithmetic(self, multiply_adds: float, of_floats: bool):
        products = self._library["float_products" if of_floats else "byte_products"]
        return partial(products, ctypes.c_int64(int(multiply_adds) // products(ctypes.c_int64(1))))

    def memory(self, source, target):
        spans = [(each.ctypes, ctypes.c_int64(each.nbytes)) for each in (source, target)]
        return partial(self._library.stream, *spans[0], *spans[1])


def openvino_request(model: str | bytes, threads: int, shapes: dict | None = None):
    """The package, and a request in float32. With `shapes` it is for those alone, as for any fixed size."""
    sys.modules["openvino_telemetry"] = None  # It would report its use over the network.
    import openvino

    read = (core := openvino.Core()).read_model(model)
    if shapes:
        read.reshape(shapes)
    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
    }
    return openvino, core.compile_model(read, "CPU", settings).create_infer_request()
