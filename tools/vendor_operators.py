"""The operators of bench_vendor.py: each as TE tensors, and as the ONNX nodes that do the same work.

The spaces were developed on DEVELOPED. HELD_OUT was written down before them, and is for a final look only.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from onnx import helper, numpy_helper, parser
from tvm import te, topi

from benchkit import openvino_request

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Operator:
    inputs: tuple[Shape, ...]
    compute: Callable[..., Any]  # From the input placeholders to the output tensor.
    onnx_type: str  # Or several nodes in ONNX's text form, from input0 and so on to output.
    attributes: dict[str, Any] = field(default_factory=dict)
    dtypes: tuple[str, ...] = ()  # Of the inputs; float32 where none is given.
    multiply_adds: int = 0  # 0 where memory, not arithmetic, sets the limit.
    blas: Literal["plain", "transposed"] | None = None  # How NumPy's matmul takes the second input.
    constants: tuple[int, ...] = ()  # The inputs that are weights, which every contender may pack beforehand.

    def tensors(self) -> list[Any]:
        dtypes = self.dtypes or ("float32",) * len(self.inputs)
        inputs = [
            te.placeholder(shape, dtype, f"input{number}")
            for number, (shape, dtype) in enumerate(zip(self.inputs, dtypes, strict=True))
        ]
        return [*inputs, self.compute(*inputs)]


def _product(a: Any, b: Any, transposed: bool = False) -> Any:
    """A matmul over the last two axes, in int32 where the inputs are integers."""
    k = te.reduce_axis((0, a.shape[-1]), "k")
    wide = "int32" if "int" in str(a.dtype) else a.dtype

    def element(*place: Any) -> Any:
        *batch, i, j = place
        right = b[(*batch, j, k)] if transposed else b[(*batch, k, j)]
        return te.sum(a[(*batch, i, k)].astype(wide) * right.astype(wide), k)

    return te.compute((*a.shape[:-1], b.shape[-2 if transposed else -1]), element, "product")


def _matmul(m: int, k: int, n: int, batch: Shape = ()) -> Operator:
    work = m * k * n * int(np.prod(batch))
    return Operator(
        ((*batch, m, k), (*batch, k, n)),
        _product,
        "MatMul",
        multiply_adds=work,
        blas="plain",
        constants=() if batch else (1,),
    )


def _dense(m: int, k: int, n: int) -> Operator:
    def compute(a: Any, b: Any) -> Any:
        return _product(a, b, transposed=True)

    return Operator(
        ((m, k), (n, k)),
        compute,
        "Gemm",
        {"transB": 1},
        multiply_adds=m * k * n,
        blas="transposed",
        constants=(1,),
    )


def _convolution(channels: int, side: int, filters: int, window: int, stride: int = 1) -> Operator:
    pad = window // 2
    result_side = (side + 2 * pad - window) // stride + 1
    return Operator(
        ((1, channels, side, side), (filters, channels, window, window)),
        lambda image, weights: topi.nn.conv2d_nchw(image, weights, stride, pad, 1),
        "Conv",
        {"pads": [pad] * 4, "strides": [stride] * 2},
        multiply_adds=filters * channels * (window * result_side) ** 2,
        constants=(1,),
    )


def _gelu(x: Any) -> Any:
    return te.compute(x.shape, lambda i, j: x[i, j] * 0.5 * (1 + te.erf(x[i, j] * 0.5**0.5)), "gelu")


DEVELOPED = {
    "matmul_1024": _matmul(1024, 1024, 1024),
    "matmul_prime": _matmul(251, 509, 383),
    "dense_nt": _dense(128, 768, 768),
    "conv_nchw": _convolution(128, 28, 128, window=3),
    "softmax": Operator(((1536, 128),), lambda x: topi.nn.softmax(x, axis=-1), "Softmax", {"axis": -1}),
    "layer_norm": Operator(
        ((128, 768), (768,), (768,)),
        lambda x, scale, shift: topi.nn.layer_norm(x, scale, shift, axis=[1]),
        "LayerNormalization",
        {"axis": -1},
        constants=(1, 2),
    ),
    "gelu": Operator(((128, 3072),), _gelu, "Gelu"),
    "int8_matmul": Operator(
        ((128, 768), (768, 768)),
        _product,
        "MatMulInteger",
        dtypes=("uint8", "int8"),
        multiply_adds=128 * 768 * 768,
        constants=(1,),
    ),
}

HELD_OUT = {
    "depthwise": Operator(
        ((1, 144, 56, 56), (144, 1, 3, 3)),
        lambda image, weights: topi.nn.depthwise_conv2d_nchw(image, weights, 1, 1, 1),
        "Conv",
        {"pads": [1] * 4, "group": 144},
        multiply_adds=144 * 56 * 56 * 9,
        constants=(1,),
    ),
    "conv_strided": _convolution(64, 56, 96, window=3, stride=2),
    "conv_1x1": _convolution(512, 14, 192, window=1),
    "batched_matmul": _matmul(197, 197, 64, batch=(6,)),
    "matrix_vector": _dense(1, 1280, 1000),
    "max_pool": Operator(
        ((1, 64, 112, 112),),
        lambda x: topi.nn.pool2d(x, (3, 3), (2, 2), (1, 1), (1, 1, 1, 1), "max"),
        "MaxPool",
        {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4},
    ),
    "log_softmax": Operator(((96, 1001),), topi.nn.log_softmax, "LogSoftmax", {"axis": -1}),
    "to_channels_last": Operator(
        ((1, 96, 55, 55),), lambda x: topi.transpose(x, (0, 2, 3, 1)), "Transpose", {"perm": [0, 2, 3, 1]}
    ),
}


def as_onnx(operator: Operator, inputs: Sequence[NDArray[Any]], output: NDArray[Any]) -> tuple[bytes, dict]:
    """A model that holds the constants, and the other inputs by name."""
    arrays = {f"input{number}": array for number, array in enumerate(inputs)}
    if operator.onnx_type.isidentifier():
        nodes = [helper.make_node(operator.onnx_type, list(arrays), ["output"], **operator.attributes)]
    else:
        nodes = list(parser.parse_graph(f"operator () => () {{ {operator.onnx_type} }}").node)
    weights = [numpy_helper.from_array(arrays.pop(f"input{n}"), f"input{n}") for n in operator.constants]
    described = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in [*arrays.items(), ("output", output)]
    ]
    graph = helper.make_graph(nodes, "operator", described[:-1], described[-1:], weights)
    return helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9
    ).SerializeToString(), arrays


def onnxruntime_call(
    operator: Operator, inputs: Sequence[NDArray[Any]], output: NDArray[Any], threads: int = 1
) -> Callable[[], object]:
    """A call that reads `inputs` and fills `output` in place."""
    model, arrays = as_onnx(operator, inputs, output)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    binding = session.io_binding()
    for name, array in arrays.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("output", "cpu", 0, output.dtype, output.shape, output.ctypes.data)

    def call(_kept_alive: object = (arrays, output)) -> None:
        session.run_with_iobinding(binding)

    return call


def openvino_call(
    operator: Operator, inputs: Sequence[NDArray[Any]], output: NDArray[Any], threads: int = 1
) -> Callable[[], object]:
    """Likewise."""
    model, arrays = as_onnx(operator, inputs, output)
    openvino, request = openvino_request(model, threads)
    for name, array in (arrays | {"output": output}).items():
        request.set_tensor(name, openvino.Tensor(array, shared_memory=True))
    return partial(request.infer, share_outputs=True)
