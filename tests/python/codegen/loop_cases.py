"""Operators that are not contractions. Each takes four sizes, and gives TE tensors and a NumPy function."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tunefarm.tvm_api.modules import tvm

te = tvm.te
topi = __import__("tvm.topi").topi
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def unary(name, compute, reference, dtype="float32"):
    def make(*shape):
        x = te.placeholder(shape, dtype, "x")
        return [x, compute(x)], reference

    CASES[name] = make


def normalized(x, axis):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-5)


def log_softmax(x, axis):
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def windows(x, axes, size, step, pad, fill):
    padded = np.pad(x, [(pad, pad) if axis in axes else (0, 0) for axis in range(4)], constant_values=fill)
    every = sliding_window_view(padded, (size, size), axes)
    return every[tuple(slice(None, None, step if axis in axes else 1) for axis in range(4))]


def pool(kind, layout, size, step, dtype="float32"):
    axes, pad = (layout.index("H"), layout.index("W")), size // 2
    combine = {"max": np.nanmax, "avg": np.nanmean}[kind]
    unary(
        f"{kind}_pool_{size}_{step}_{layout}_{dtype}",
        lambda x: topi.nn.pool2d(x, (size,) * 2, (step,) * 2, (1, 1), (pad,) * 4, kind, False, layout, False),
        lambda x: combine(windows(x.astype("float64"), axes, size, step, pad, np.nan), (-2, -1)),
        dtype,
    )


def reduction(name, axis, dtype="float32"):
    def compute(x):
        return getattr(topi, name)(x, axis, keepdims=axis is None)

    def reference(x):
        return getattr(np, name)(x, axis, keepdims=axis is None)

    unary(f"{name}_{axis}_{dtype}", compute, reference, dtype)


def transpose(order, dtype="float32"):
    unary(
        f"transpose_{order}_{dtype}", lambda x: topi.transpose(x, order), lambda x: x.transpose(order), dtype
    )


def softmax(axis, dtype="float32"):
    name = f"softmax_{axis}_{dtype}"
    unary(name, lambda x: topi.nn.softmax(x, axis), lambda x: np.exp(log_softmax(x, axis)), dtype)


for arguments in [(3,), (1,), (3, "float16"), (2, "float64")]:
    softmax(*arguments)
for arguments in [("max", "NCHW", 3, 2), ("max", "NHWC", 3, 2), ("avg", "NCHW", 3, 1), ("avg", "NHWC", 5, 3)]:
    pool(*arguments)
pool("max", "NCHW", 5, 1, "int8")
for arguments in [("sum", 3), ("sum", 0), ("sum", (0, 2, 3)), ("sum", None), ("max", (2, 3)), ("min", 1)]:
    reduction(*arguments)
for arguments in [("argmax", 3, "int8"), ("argmin", 1), ("argmax", 3), ("sum", 3, "bfloat16")]:
    reduction(*arguments)
for arguments in [("any", 3, "bool"), ("sum", (1, 3), "int32"), ("max", 3, "uint8")]:
    reduction(*arguments)
for arguments in [((0, 1, 3, 2),), ((0, 3, 1, 2), "int8"), ((3, 2, 1, 0), "float16"), ((0, 2, 1, 3),)]:
    transpose(*arguments)
transpose((1, 3, 0, 2), "float64")

unary("log_softmax", topi.nn.log_softmax, lambda x: log_softmax(x, 3))
unary("global_pool", lambda x: topi.nn.global_pool(x, "avg"), lambda x: x.mean((2, 3), keepdims=True))
unary(
    "pad",
    lambda x: topi.nn.pad(x, [0, 1, 2, 3], [1, 0, 0, 2]),
    lambda x: np.pad(x, [(0, 1), (1, 0), (2, 0), (3, 2)]),
)
unary("flip", lambda x: topi.flip(x, 3), lambda x: x[..., ::-1])
unary("repeat", lambda x: topi.repeat(topi.repeat(x, 2, 2), 3, 3), lambda x: x.repeat(2, 2).repeat(3, 3))
unary("tile", lambda x: topi.tile(x, (1, 2, 1, 3)), lambda x: np.tile(x, (1, 2, 1, 3)))
unary("compare", lambda x: topi.greater(x, 0.5), lambda x: x > 0.5)
unary("tanh_transposed", lambda x: topi.tanh(topi.transpose(x)), lambda x: np.tanh(x.T))
unary("swish_bfloat16", lambda x: x * topi.sigmoid(x), lambda x: x / (1 + np.exp(-x)), "bfloat16")
unary(
    "gelu",
    lambda x: x * 0.5 * (topi.erf(x / math.sqrt(2)) + 1.0),
    lambda x: x * 0.5 * (np.vectorize(math.erf)(x / math.sqrt(2)) + 1),
)
unary(
    "quantize",
    lambda x: topi.clip(topi.floor(x / 0.125) + 128.0, 0.0, 255.0).astype("uint8"),
    lambda x: np.clip(np.floor(x * 8) + 128, 0, 255),
)
unary(
    "shares_of_row",
    lambda x: x / topi.sum(topi.abs(x), 3, keepdims=True),
    lambda x: x / np.abs(x).sum(3, keepdims=True),
)
unary(
    "causal_softmax",
    lambda x: topi.nn.softmax(te.compute(x.shape, lambda *i: te.if_then_else(i[3] <= i[2], x[i], -1e9))),
    lambda x: np.exp(log_softmax(np.where(np.tri(*x.shape[2:]), x, -1e9), 3)),
)


@case
def reshaped_transpose(a, b, c, d):
    x = te.placeholder((a, b, c, d), name="x")
    y = topi.reshape(topi.transpose(topi.reshape(x, (a * b, d, c)), (2, 0, 1)), (a * d, b * c))
    return [x, y], lambda x: x.reshape(a * b, d, c).transpose(2, 0, 1).reshape(a * d, b * c)


@case
def layer_norm(*shape):
    x, g, b = te.placeholder(shape), te.placeholder(shape[3:]), te.placeholder(shape[3:])
    return [x, g, b, topi.nn.layer_norm(x, g, b, [3])], lambda x, g, b: normalized(x, 3) * g + b


@case
def rms_norm(*shape):
    x, g = te.placeholder(shape, "float16"), te.placeholder(shape[2:], "float16")
    y = topi.nn.rms_norm(x, g, [2, 3])
    return [x, g, y], lambda x, g: x * g / np.sqrt((x * x).mean((2, 3), keepdims=True) + 1e-5)


@case
def group_norm(a, b, c, d):
    x, g = te.placeholder((a, b * 4, c, d)), te.placeholder((b * 4,))

    def reference(x, g):
        return (normalized(x.reshape(a, b, -1), 2).reshape(x.shape) + 1) * g[:, None, None]

    return [x, g, topi.nn.group_norm(x, g, g, b, 1, [2, 3])], reference


@case
def broadcasts(a, b, c, d):
    x, y, z = te.placeholder((a, b, c, d)), te.placeholder((b, 1, 1)), te.placeholder((d,))
    return [x, y, z, topi.nn.relu(x * topi.exp(y) + topi.tanh(z))], lambda x, y, z: np.maximum(
        x * np.exp(y) + np.tanh(z), 0
    )


@case
def concatenate(a, b, c, d):
    x, y = te.placeholder((a, b, c, d)), te.placeholder((a, b, c, c))
    joined = topi.concatenate([x, y, x], 3)
    return [x, y, topi.concatenate([joined, joined], 1)], lambda x, y: np.tile(
        np.concatenate([x, y, x], 3), (1, 2, 1, 1)
    )


@case
def gather(a, b, c, d):
    x, rows, columns = (
        te.placeholder((c, d)),
        te.placeholder((a * b,), "int64"),
        te.placeholder((c,), "int32"),
    )
    y = topi.take(topi.take(x, rows, 0, mode="clip"), columns, 1, mode="wrap")
    return [x, rows, columns, y], lambda x, rows, columns: x.take(rows, 0, mode="clip").take(
        columns, 1, mode="wrap"
    )


@case
def guarded_division(*shape):
    x, y = te.placeholder(shape, "int32"), te.placeholder(shape, "int32")
    z = te.compute(shape, lambda *i: te.if_then_else(y[i] > 0, x[i] // y[i], 7))
    return [x, y, z], lambda x, y: np.where(y > 0, x // np.maximum(y, 1), 7)


@case
def ordered_reduction(a, b, c, d):
    """Its terms cannot be reordered."""
    x, k = te.placeholder((a * b * c, d)), te.reduce_axis((0, d))
    decay = te.comm_reducer(lambda total, term: total * 0.5 + term, lambda dtype: tvm.tirx.const(0, dtype))
    return [
        x,
        te.compute(x.shape[:1], lambda i: decay(x[i, k], axis=k)),
    ], lambda x: x @ 0.5 ** np.arange(d)[::-1]


@case
def softmax_with_two_exponentials(a, b, c, d):
    x, k = te.placeholder((a * b, c, d)), te.reduce_axis((0, c))
    total = te.compute((d, a * b), lambda j, i: te.sum(te.exp(x[i, k, j]), k))
    y = te.compute(x.shape, lambda i, n, j: te.exp(x[i, n, j]) / total[j, i])
    return [x, y], lambda x: np.exp(log_softmax(x, 1))
