"""More operators for bench_vendor.py: a broad set of those that are not matrix products or convolutions."""

import math
from collections.abc import Callable
from typing import Any

from tvm import te, topi

from vendor_operators import Operator, Shape

_IMAGE, _TOKENS = (1, 48, 40, 40), (200, 640)


def _unary(
    shape: Shape, compute: Callable[..., Any], onnx: str, dtype: str = "float32", **more: Any
) -> Operator:
    return Operator((shape,), compute, onnx, more, (dtype,))


def _ints(name: str, *values: int) -> str:
    return f"{name} = Constant<value_ints: ints = {list(values)}>() "


def _softmax(shape: Shape, axis: int, dtype: str = "float32") -> Operator:
    return _unary(shape, lambda x: topi.nn.softmax(x, axis), "Softmax", dtype, axis=axis)


def _reduction(shape: Shape, name: str, *axes: int, dtype: str = "float32") -> Operator:
    def compute(x: Any) -> Any:
        total = getattr(topi, "sum" if name == "Mean" else name.lower())(x, axes, keepdims=True)
        return total / float(math.prod(shape[axis] for axis in axes)) if name == "Mean" else total

    return _unary(shape, compute, _ints("axes", *axes) + f"output = Reduce{name}(input0, axes)", dtype)


def _argmax(shape: Shape, axis: int) -> Operator:
    return _unary(shape, lambda x: topi.argmax(x, axis).astype("int64"), "ArgMax", axis=axis, keepdims=0)


def _pool(shape: Shape, kind: str, window: int, stride: int, pad: int, layout: str = "NCHW") -> Operator:
    def compute(x: Any) -> Any:
        return topi.nn.pool2d(x, (window,) * 2, (stride,) * 2, (1, 1), (pad,) * 4, kind, False, layout, False)

    node = {"max": "MaxPool", "avg": "AveragePool"}[kind]
    node += f"<kernel_shape={[window] * 2}, strides={[stride] * 2}, pads={[pad] * 4}>"
    if layout == "NCHW":
        return _unary(shape, compute, f"output = {node}(input0)")
    turned = f"x = Transpose<perm=[0,3,1,2]>(input0) y = {node}(x) output = Transpose<perm=[0,2,3,1]>(y)"
    return _unary(shape, compute, turned)


def _transpose(shape: Shape, *order: int, dtype: str = "float32") -> Operator:
    return _unary(shape, lambda x: topi.transpose(x, order), "Transpose", dtype, perm=order)


def _resize(method: str, mode: str) -> Operator:
    def compute(x: Any) -> Any:
        return topi.image.resize2d(x, (0.0,) * 4, (80, 80), "NCHW", method, mode)

    kind = f'mode="{method.split("_")[0]}", coordinate_transformation_mode="{mode}", nearest_mode="floor"'
    return _unary(
        _IMAGE, compute, _ints("to", 1, 48, 80, 80) + f'output = Resize<{kind}>(input0, "", "", to)'
    )


def _softmax_by_hand(x: Any) -> Any:
    j, k = (te.reduce_axis((0, x.shape[1])) for _ in range(2))
    top = te.compute(x.shape[:1], lambda i: te.max(x[i, j], j), "top")
    total = te.compute(x.shape[:1], lambda i: te.sum(te.exp(x[i, k] - top[i]), k), "total")
    return te.compute(x.shape, lambda i, n: te.exp(x[i, n] - top[i]) / total[i], "shares")


def _layer_norm_by_hand(x: Any, scale: Any, shift: Any) -> Any:
    width = int(x.shape[1])
    j, k = (te.reduce_axis((0, width)) for _ in range(2))
    mean = te.compute(x.shape[:1], lambda i: te.sum(x[i, j] / width, j), "mean")
    spread = te.compute(x.shape[:1], lambda i: te.sum((x[i, k] - mean[i]) * (x[i, k] - mean[i]), k), "spread")
    return te.compute(
        x.shape, lambda i, n: (x[i, n] - mean[i]) / te.sqrt(spread[i] / width + 1e-5) * scale[n] + shift[n]
    )


def _attention(queries: Any, keys: Any, values: Any) -> Any:
    weights = topi.nn.softmax(topi.nn.batch_matmul(queries, keys) * 0.125)
    return topi.nn.batch_matmul(weights, values, transpose_b=False)


def _layer_norm(shape: Shape, dtype: str = "float32") -> Operator:
    def compute(x: Any, scale: Any, shift: Any) -> Any:
        return topi.nn.layer_norm(x, scale, shift, [1])

    return Operator((shape, shape[1:], shape[1:]), compute, "LayerNormalization", dtypes=(dtype,) * 3)


BREADTH = {
    "softmax_short": _softmax((8000, 10), 1),
    "softmax_long": _softmax((4, 32003), 1),
    "softmax_channels": _softmax((1, 21, 65, 65), 1),
    "softmax_float16": _softmax((384, 384), 1, "float16"),
    "softmax_float64": _softmax((200, 300), 1, "float64"),
    "softmax_by_hand": _unary((591, 197), _softmax_by_hand, "Softmax"),
    "log_softmax_rows": _unary((700, 77), topi.nn.log_softmax, "LogSoftmax"),
    "log_softmax_columns": _unary((77, 700), lambda x: topi.nn.log_softmax(x, 0), "LogSoftmax", axis=0),
    "layer_norm_short": _layer_norm((3000, 24)),
    "layer_norm_float16": _layer_norm(_TOKENS, "float16"),
    "layer_norm_by_hand": Operator(((197, 383), (383,), (383,)), _layer_norm_by_hand, "LayerNormalization"),
    "rms_norm": Operator(
        ((64, 2048), (2048,)),
        lambda x, g: topi.nn.rms_norm(x, g, [1]),
        "SimplifiedLayerNormalization",
        {"epsilon": 1e-5},
    ),
    "instance_norm": Operator(
        (_IMAGE, (48,), (48,)),
        lambda x, g, b: topi.nn.instance_norm(x, g, b, 1, [2, 3]),
        "InstanceNormalization",
    ),
    "group_norm": Operator(
        (_IMAGE,),
        lambda x: topi.nn.group_norm(
            x, topi.full((48,), "float32", 1), topi.full((48,), "float32", 0), 4, 1, [2, 3]
        ),
        _ints("groups", 1, 4, -1) + "one = Constant<value_floats=[1.0,1.0,1.0,1.0]>() zero = Sub(one, one) "
        "x = Reshape(input0, groups) y = InstanceNormalization(x, one, zero) "
        "s = Shape(input0) output = Reshape(y, s)",
    ),
    "batch_norm": Operator(
        (_IMAGE, *[(48,)] * 4),
        lambda x, g, b, mean, spread: topi.nn.batch_norm(x, g, b, mean, topi.abs(spread))[0],
        "v = Abs(input4) output = BatchNormalization(input0, input1, input2, input3, v)",
    ),
    "l2_normalize": _unary(
        _TOKENS, lambda x: x / topi.sqrt(topi.sum(x * x, 1, keepdims=True)), "LpNormalization"
    ),
    "local_response_norm": _unary(_IMAGE, lambda x: topi.nn.lrn(x, 5, bias=1.0), "LRN", size=5),
    "sum_rows": _reduction((500, 777), "Sum", 1),
    "sum_short_rows": _reduction((30000, 5), "Sum", 1),
    "sum_columns": _reduction((777, 500), "Sum", 0),
    "sum_all": _reduction((500, 777), "Sum", 0, 1),
    "sum_int32": _reduction((500, 300), "Sum", 1, dtype="int32"),
    "mean_middle": _reduction((8, 197, 96), "Mean", 1),
    "max_rows": _reduction((500, 300), "Max", 1),
    "max_columns_float64": _reduction((300, 250), "Max", 0, dtype="float64"),
    "argmax_rows": _argmax((128, 1000), 1),
    "argmax_channels": _argmax((1, 21, 65, 65), 1),
    "max_pool_2": _pool(_IMAGE, "max", 2, 2, 0),
    "max_pool_5": _pool((1, 128, 20, 20), "max", 5, 1, 2),
    "max_pool_channels_last": _pool((1, 40, 40, 48), "max", 3, 1, 1, "NHWC"),
    "avg_pool_3": _pool((1, 64, 35, 35), "avg", 3, 1, 1),
    "avg_pool_small": _pool((1, 512, 14, 14), "avg", 2, 2, 0),
    "avg_pool_channels_last": _pool((1, 35, 35, 64), "avg", 3, 2, 1, "NHWC"),
    "global_pool": _unary((1, 2048, 7, 7), lambda x: topi.nn.global_pool(x, "avg"), "GlobalAveragePool"),
    "relu": _unary(_TOKENS, topi.nn.relu, "Relu"),
    "sigmoid": _unary(_TOKENS, topi.sigmoid, "Sigmoid"),
    "tanh": _unary(_TOKENS, topi.tanh, "Tanh"),
    "exp": _unary(_TOKENS, topi.exp, "Exp"),
    "exp_float64": _unary((200, 300), topi.exp, "Exp", "float64"),
    "tanh_float64": _unary((200, 300), topi.tanh, "Tanh", "float64"),
    "silu": _unary(_TOKENS, lambda x: x * topi.sigmoid(x), "s = Sigmoid(input0) output = Mul(input0, s)"),
    "softplus": _unary(_TOKENS, lambda x: topi.log(topi.exp(x) + 1.0), "Softplus"),
    "gelu_tanh": _unary(
        _TOKENS,
        lambda x: 0.5 * x * (1 + topi.tanh(0.7978845608 * (x + 0.044715 * x * x * x))),
        "Gelu",
        approximate="tanh",
    ),
    "add_bias": Operator((_IMAGE, (48, 1, 1)), topi.add, "Add"),
    "add_odd": Operator(((333, 211), (333, 211)), topi.add, "Add"),
    "multiply_outer": Operator(((333, 1), (1, 211)), topi.multiply, "Mul"),
    "to_float16": _unary(_TOKENS, lambda x: x.astype("float16"), "Cast", to=10),
    "from_uint8": _unary(_TOKENS, lambda x: x.astype("float32"), "Cast", "uint8", to=1),
    "quantize": _unary(
        _TOKENS,
        lambda x: topi.clip(topi.round(x / 0.03125), -128.0, 127.0).astype("int8"),
        "s = Constant<value_float=0.03125>() z = Constant<value=int8{0}>() "
        "output = QuantizeLinear(input0, s, z)",
    ),
    "transpose": _transpose((512, 512), 1, 0),
    "transpose_odd": _transpose((1001, 333), 1, 0),
    "transpose_heads": _transpose((1, 128, 12, 64), 0, 2, 1, 3),
    "transpose_reversed": _transpose((9, 10, 11, 12, 13), 4, 3, 2, 1, 0),
    "transpose_pixels": _transpose((224, 224, 3), 2, 0, 1),
    "transpose_planes_uint8": _transpose((3, 224, 224), 1, 2, 0, dtype="uint8"),
    "transpose_int8": _transpose((640, 480), 1, 0, dtype="int8"),
    "depth_to_space": _unary(
        _IMAGE, lambda x: topi.nn.depth_to_space(x, 2, "NCHW"), "DepthToSpace", blocksize=2
    ),
    "concatenate_channels": Operator(
        (_IMAGE, (1, 17, 40, 40)), lambda *x: topi.concatenate(x, 1), "Concat", {"axis": 1}
    ),
    "concatenate_rows": Operator(
        ((300, 100), (300, 211)), lambda *x: topi.concatenate(x, 1), "Concat", {"axis": 1}
    ),
    "pad": _unary(
        _IMAGE,
        lambda x: topi.nn.pad(x, [0, 0, 1, 1]),
        _ints("by", *[0, 0, 1, 1] * 2) + "output = Pad(input0, by)",
    ),
    "gather_rows": Operator(
        ((1000, 384), (256,)),
        lambda x, at: topi.take(x, at, 0, mode="wrap"),
        "Gather",
        dtypes=("float32", "int64"),
    ),
    "gather_columns": Operator(
        ((300, 200), (150,)),
        lambda x, at: topi.take(x, at, 1, mode="wrap"),
        "Gather",
        {"axis": 1},
        ("float32", "int64"),
    ),
    "resize_nearest": _resize("nearest_neighbor", "asymmetric"),
    "resize_linear": _resize("linear", "half_pixel"),
    "cumsum_rows": _unary(
        _TOKENS, lambda x: topi.cumsum(x, 1), "axis = Constant<value_int=1>() output = CumSum(input0, axis)"
    ),
    "cumsum_columns": _unary(
        _TOKENS, lambda x: topi.cumsum(x, 0), "axis = Constant<value_int=0>() output = CumSum(input0, axis)"
    ),
    "attention": Operator(
        ((4, 128, 64),) * 3,
        _attention,
        "k = Transpose<perm=[0,2,1]>(input1) s = MatMul(input0, k) c = Constant<value_float=0.125>() "
        "t = Mul(s, c) w = Softmax(t) output = MatMul(w, input2)",
        multiply_adds=2 * 4 * 128 * 128 * 64,
    ),
}
