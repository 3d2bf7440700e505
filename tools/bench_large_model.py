"""The memory that `tunefarm tune` takes for an ONNX model with 3 GB of external weights.

It is the peak, over time, of the resident memory of all the command's processes together. Mapped files count,
and so does a page that several processes share, in each of them. The quick form has 0.5 GB of weights.
"""

import contextlib
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import psutil
from onnx import helper

from benchkit import TUNEFARM, Report, arguments

SIDE = 4096


def written(folder: Path, layers: int) -> Path:
    """Dense layers, of which every other one has its weights transposed, as PyTorch exports them."""
    rng, nodes, weights = np.random.default_rng(0), [], []
    with open(folder / "weights.bin", "wb") as file:
        for n in range(layers):
            tensor = onnx.TensorProto(name=f"w{n}", dims=[SIDE, SIDE], data_type=onnx.TensorProto.FLOAT)
            tensor.data_location, offset = onnx.TensorProto.EXTERNAL, file.tell()
            length = file.write((rng.random((SIDE, SIDE), "float32") - 0.5) * (12 / SIDE) ** 0.5)
            for key, value in {"location": "weights.bin", "offset": offset, "length": length}.items():
                tensor.external_data.add(key=key, value=str(value))
            weights.append(tensor)
            nodes.append(helper.make_node("Gemm", [f"x{n}", f"w{n}"], [f"p{n}"], transB=n % 2))
            nodes.append(helper.make_node("Tanh", [f"p{n}"], [f"x{n + 1}"]))
    x, y = (helper.make_tensor_value_info(f"x{n}", onnx.TensorProto.FLOAT, [1, SIDE]) for n in (0, layers))
    graph = helper.make_graph(nodes, "large", [x], [y], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, path := folder / "large.onnx")
    return path


def resident(root: psutil.Process) -> int:
    total = 0
    with contextlib.suppress(psutil.Error):
        for each in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                total += each.memory_info().rss
    return total


def main() -> None:
    options, report = arguments(__doc__).parse_args(), Report("large_model")
    layers = 8 if options.quick else 45
    with tempfile.TemporaryDirectory() as folder:
        command = [*TUNEFARM, "tune", written(Path(folder), layers), "--trials", "0", "--output", "large.so"]
        began, peak, size = time.monotonic(), 0, layers * SIDE * SIDE * 4
        with psutil.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None:
                peak = max(peak, resident(process))
                time.sleep(0.05)
        if process.returncode:
            raise SystemExit("The command failed.")
    detail = f"{peak / 1e9:.2f} GB for {size / 1e9:.2f} GB, in {time.monotonic() - began:.0f} s"
    report.figure(
        "peak memory over the weights", peak / size, at_most=None if options.quick else 2.5, detail=detail
    )


if __name__ == "__main__":
    main()
