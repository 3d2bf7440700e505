"""Tunes a kernel and a whole model for the emulated board, exports both, and runs the exports on it."""

import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

import board
from benchkit import TUNEFARM, arguments
from tunefarm import LocalFarm

# Calls NAME_run on the arrays in files, as a program on the board would, and writes back the last.
_CALLER = """
import ctypes, pathlib, sys
library, *paths = map(pathlib.Path, sys.argv[1:])
arrays = [ctypes.create_string_buffer(each.read_bytes(), each.stat().st_size) for each in paths]
assert getattr(ctypes.CDLL(str(library)), f"{library.stem}_run")(*arrays) == 0
paths[-1].write_bytes(arrays[-1].raw)
"""


def small_model(rng):
    """A convolution, pooling and a classifier, from [1, 3, 16, 16] to [1, 10]."""
    shapes = {"filters": (8, 3, 3, 3), "bias": (8,), "weights": (512, 10)}
    constants = [
        numpy_helper.from_array(rng.normal(0, 0.1, shape).astype("float32"), name)
        for name, shape in shapes.items()
    ]
    nodes = [
        helper.make_node("Conv", ["image", "filters", "bias"], ["convolved"], pads=[1] * 4),
        helper.make_node("Relu", ["convolved"], ["active"]),
        helper.make_node("MaxPool", ["active"], ["pooled"], kernel_shape=[2, 2], strides=[2, 2]),
        helper.make_node("Flatten", ["pooled"], ["flat"]),
        helper.make_node("MatMul", ["flat", "weights"], ["scores"]),
        helper.make_node("Softmax", ["scores"], ["classes"]),
    ]
    image = helper.make_tensor_value_info("image", TensorProto.FLOAT, [1, 3, 16, 16])
    classes = helper.make_tensor_value_info("classes", TensorProto.FLOAT, [1, 10])
    graph = helper.make_graph(nodes, "net", [image], [classes], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)


def error_on_board(library, inputs, expected):
    """The largest difference from `expected`, as a share of its largest element."""
    paths = [library.with_suffix(f".{number}") for number in range(len(inputs) + 1)]
    for path, array in zip(paths, [*inputs, np.full_like(expected, np.nan)], strict=True):
        array.tofile(path)
    subprocess.run(board.python("-c", _CALLER, library, *paths), check=True)
    answer = np.fromfile(paths[-1], expected.dtype).reshape(expected.shape)
    return float(abs(answer - expected).max() / abs(expected).max())


def check(folder, kernel_trials, model_trials):
    """Raises unless both were checked on the board and their exports are right there. Gives their errors."""

    def tunefarm(*words):
        command = [*TUNEFARM, *map(str, words), "--json"]
        return json.loads(subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=True).stdout)

    rng = np.random.default_rng(0)
    onnx.save(small_model(rng), folder / "net.onnx")
    with LocalFarm(0) as farm, board.device(farm.address):
        there = ["--tracker", farm.address, "--key", board.KEY]
        kernel = tunefarm("tune", "matmul", "--size", "n=32", "--trials", kernel_trials, *there)
        assert kernel["best"]["checked"] and "aarch64" in kernel["target"], kernel
        tunefarm("export", kernel["log"], "-o", "product.so")
        tunefarm("tune", "net.onnx", "--trials", model_trials, "--output", "net.so", *there)
    a, b = rng.standard_normal((2, 32, 32), "float32")
    image = rng.standard_normal((1, 3, 16, 16), "float32")
    (classes,) = onnxruntime.InferenceSession(folder / "net.onnx").run(None, {"image": image})
    errors = {
        "the kernel against NumPy": error_on_board(folder / "product.so", [a, b], a @ b),
        "the model against onnxruntime": error_on_board(folder / "net.so", [image], classes),
    }
    assert all(error < 1e-5 for error in errors.values()), errors
    return errors


if __name__ == "__main__":
    trials = (2, 2) if arguments(__doc__).parse_args().quick else (16, 16)
    with tempfile.TemporaryDirectory() as name:
        for label, error in check(Path(name), *trials).items():
            print(f"On the board, {label}: largest error {error:.1e}")
