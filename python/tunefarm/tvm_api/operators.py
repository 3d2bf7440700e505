"""The built-in operators as tensor expressions: float32, channels last. A size may be a TIR variable."""

from typing import Any

from tunefarm.support.errors import InputError, require_positive
from tunefarm.tvm_api.modules import tvm

te = tvm.te


def matmul(n: int = 512, m: int = 0, k: int = 0) -> list[Any]:
    """C[m, n] = A[m, k] B[k, n]. An `m` or `k` of 0 follows `n`."""
    _require_positive(n=n)
    a, b = te.placeholder((_or(m, n), _or(k, n)), name="A"), te.placeholder((_or(k, n), n), name="B")
    return [a, b, _product(a, b)]


def batch_matmul(batch: int = 8, n: int = 128, m: int = 0, k: int = 0) -> list[Any]:
    _require_positive(batch=batch, n=n)
    a, b = (
        te.placeholder((batch, _or(m, n), _or(k, n)), name="A"),
        te.placeholder((batch, _or(k, n), n), name="B"),
    )
    r = te.reduce_axis((0, _or(k, n)), "k")
    return [
        a,
        b,
        te.compute((batch, _or(m, n), n), lambda g, i, j: te.sum(a[g, i, r] * b[g, r, j], r), name="C"),
    ]


def dense_bias_relu(batch: int = 128, n: int = 512, k: int = 0) -> list[Any]:
    _require_positive(batch=batch, n=n)
    x, w = te.placeholder((batch, _or(k, n)), name="X"), te.placeholder((_or(k, n), n), name="W")
    bias, product = te.placeholder((n,), name="bias"), _product(x, w)
    return [
        x,
        w,
        bias,
        te.compute((batch, n), lambda i, j: te.max(product[i, j] + bias[j], 0.0), name="relu"),
    ]


def conv2d(
    batch: int = 1, size: int = 28, channels: int = 64, filters: int = 64, kernel: int = 3, stride: int = 1
) -> list[Any]:
    _require_positive(filters=filters)
    x, padded, out = _padded_image(batch, size, channels, kernel, stride)
    weights = te.placeholder((kernel, kernel, channels, filters), name="W")
    rh, rw, rc = (
        te.reduce_axis((0, extent), name)
        for extent, name in [(kernel, "rh"), (kernel, "rw"), (channels, "rc")]
    )

    def element(n: Any, h: Any, w: Any, f: Any) -> Any:
        return te.sum(padded[n, h * stride + rh, w * stride + rw, rc] * weights[rh, rw, rc, f], [rh, rw, rc])

    return [x, weights, te.compute((batch, out, out, filters), element, name="conv")]


def depthwise_conv2d(
    batch: int = 1, size: int = 56, channels: int = 128, kernel: int = 3, stride: int = 1
) -> list[Any]:
    x, padded, out = _padded_image(batch, size, channels, kernel, stride)
    weights = te.placeholder((kernel, kernel, channels), name="W")
    rh, rw = te.reduce_axis((0, kernel), "rh"), te.reduce_axis((0, kernel), "rw")

    def element(n: Any, h: Any, w: Any, c: Any) -> Any:
        return te.sum(padded[n, h * stride + rh, w * stride + rw, c] * weights[rh, rw, c], [rh, rw])

    return [x, weights, te.compute((batch, out, out, channels), element, name="conv")]


def softmax(rows: int = 256, n: int = 512) -> list[Any]:
    _require_positive(rows=rows, n=n)
    x = te.placeholder((rows, n), name="X")
    first, second = te.reduce_axis((0, n), "k"), te.reduce_axis((0, n), "k")
    peak = te.compute((rows,), lambda i: te.max(x[i, first], first), name="peak")
    power = te.compute((rows, n), lambda i, j: te.exp(x[i, j] - peak[i]), name="power")
    total = te.compute((rows,), lambda i: te.sum(power[i, second], second), name="total")
    return [x, te.compute((rows, n), lambda i, j: power[i, j] / total[i], name="softmax")]


def _or(size: Any, default: Any) -> Any:
    return default if isinstance(size, int) and size == 0 else size


def _require_positive(**sizes: Any) -> None:
    require_positive(**{name: size for name, size in sizes.items() if not isinstance(size, tvm.ir.Expr)})


def _product(a: Any, b: Any) -> Any:
    r = te.reduce_axis((0, a.shape[1]), "k")
    return te.compute((a.shape[0], b.shape[1]), lambda i, j: te.sum(a[i, r] * b[r, j], r), name="C")


def _padded_image(batch: int, size: int, channels: int, kernel: int, stride: int) -> tuple[Any, Any, int]:
    """The input, the input padded by half the kernel, and the output's height."""
    _require_positive(batch=batch, size=size, channels=channels, kernel=kernel, stride=stride)
    if any(isinstance(each, tvm.ir.Expr) for each in (kernel, stride)):
        raise InputError("kernel and stride cannot be ranges. Give a list of their values, as in kernel=1,3.")
    if kernel % 2 == 0:
        raise InputError(f"kernel must be odd, not {kernel}.")
    x, pad = te.placeholder((batch, size, size, channels), name="X"), kernel // 2

    def element(n: Any, h: Any, w: Any, c: Any) -> Any:
        inside = te.all(h >= pad, h < size + pad, w >= pad, w < size + pad)
        return te.if_then_else(inside, x[n, h - pad, w - pad, c], 0.0)

    padded = te.compute((batch, size + 2 * pad, size + 2 * pad, channels), element, name="pad") if pad else x
    return x, padded, (size - 1) // stride + 1
