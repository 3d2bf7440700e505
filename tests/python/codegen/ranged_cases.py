"""Contractions by their sizes. Each takes four, and gives TE tensors and a NumPy function."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from codegen.loop_cases import log_softmax, te, topi

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def product(x, w, transposed=False, dtype="float32"):
    """Over the last axis of `x`. `w` is a matrix, or has the same batch axes."""
    k = te.reduce_axis((0, x.shape[-1]))

    def element(*i):
        index = (*i[: len(w.shape) - 2], *((i[-1], k) if transposed else (k, i[-1])))
        return te.sum(x(*i[:-1], k).astype(dtype) * w(*index).astype(dtype), k)

    return te.compute((*x.shape[:-1], w.shape[-2 if transposed else -1]), element)


@case
def matmul(a, b, c, d):
    x, w = te.placeholder((b, c)), te.placeholder((c, d))
    return [x, w, product(x, w)], np.matmul


@case
def transposed_matmul(a, b, c, d):
    x, w = te.placeholder((a, c, d), "float64"), te.placeholder((a, b, d), "float64")
    y = topi.transpose(product(x, w, True, "float64"), (0, 2, 1))
    return [x, w, y], lambda x, w: w @ x.swapaxes(1, 2)


@case
def dense_tanh(a, b, c, d):
    x, w, bias = te.placeholder((a, b, d)), te.placeholder((c, d)), te.placeholder((c,))
    y = topi.tanh(product(x, w, True) * 0.1 + bias)
    return [x, w, bias, y], lambda x, w, bias: np.tanh(x @ w.T * 0.1 + bias)


@case
def heads(a, b, c, d):
    x, w = te.placeholder((a * d, c)), te.placeholder((c, 3 * b))
    y = topi.transpose(topi.reshape(product(x, w), (a, d, 3, b)), (0, 2, 1, 3))
    return [x, w, y], lambda x, w: (x @ w).reshape(a, d, 3, b).swapaxes(1, 2)


@case
def cached_attention(a, b, c, d):
    """`b` new tokens after `d` old ones."""
    q, k, past = te.placeholder((a, b, c)), te.placeholder((a, b, c)), te.placeholder((a, d, c))
    keys = te.compute((a, d + b, c), lambda h, t, n: te.if_then_else(t < d, past[h, t, n], k[h, t - d, n]))

    def reference(q, k, past):
        keys = np.concatenate([past, k], 1)
        return np.exp(log_softmax(q @ keys.swapaxes(1, 2) * 0.125, 2)) @ keys

    return [q, k, past, product(topi.nn.softmax(product(q, keys, True) * 0.125), keys)], reference


def masked_attention(name, mask):
    """Two heads share each head of keys and values, and the tokens come before the heads."""

    def make(a, b, c, d):
        q, k, v = (te.placeholder((a, n, heads, b)) for n, heads in [(c * 3, 4), (d, 2), (d, 2)])
        bias, r, t = te.placeholder((a, c * 3, d)), te.reduce_axis((0, b)), te.reduce_axis((0, d))
        dots = te.compute((a, 4, c * 3, d), lambda n, h, i, j: te.sum(q[n, i, h, r] * k[n, j, h // 2, r], r))
        p = topi.nn.softmax(
            te.compute(
                dots.shape,
                lambda n, h, i, j: mask(te.if_then_else, dots[n, h, i, j] / 3, bias[n, i, j], i, j),
            )
        )
        y = te.compute((a, c * 3, 4, b), lambda n, i, h, x: te.sum(p[n, h, i, t] * v[n, t, h // 2, x], t))

        def reference(q, k, v, bias):
            dots = np.einsum("nihr,njhr->nhij", q, k.repeat(2, 2))
            scores = mask(np.where, dots / 3, bias[:, None], *np.ogrid[: c * 3, :d])
            return np.einsum("nhij,njhx->nihx", np.exp(log_softmax(scores, 3)), v.repeat(2, 2))

        return [q, k, v, bias, y], reference

    CASES[name] = make


masked_attention("causal_attention", lambda where, x, bias, i, j: where(j <= i, x + bias, -1e30))
masked_attention(
    "sparse_attention", lambda where, x, bias, i, j: x + where(where(j < 1, 2.0, bias) > 1.5, 0.0, -np.inf)
)


@case
def quantized(a, b, c, d):
    x, w = te.placeholder((a, b, c), "uint8"), te.placeholder((c, d), "int8")
    shifted = te.compute(x.shape, lambda *i: x[i].astype("int32") - 7)
    return [x, w, product(shifted, w, dtype="int32")], lambda x, w: (x.astype("int64") - 7) @ w


@case
def bytes_by_rows(a, b, c, d):
    x, w = te.placeholder((b, c), "int8"), te.placeholder((c, d), "int8")
    return [x, w, product(x, w, dtype="int32")], lambda x, w: x.astype("int64") @ w


def convolution(name, window, step, layout="NHWC", depthwise=False):
    def make(n, channels, height, width):
        pad, filters = window // 2, channels if depthwise else 24
        image = (n, height, width, channels) if layout == "NHWC" else (n, channels, height, width)
        x = te.placeholder(image)
        w = te.placeholder((window, window, channels, 1 if depthwise else filters))
        margins = [pad * (each in "HW") for each in layout]
        padded = topi.nn.pad(x, margins, margins)
        r, s, c = (te.reduce_axis((0, each)) for each in (window, window, channels))

        def element(*indices):
            i = dict(zip(layout, indices, strict=True))
            at = {
                "N": i["N"],
                "H": i["H"] * step + r,
                "W": i["W"] * step + s,
                "C": i["C"] if depthwise else c,
            }
            weight = w[r, s, i["C"], 0] if depthwise else w[r, s, c, i["C"]]
            return te.sum(padded(*map(at.get, layout)) * weight, [r, s] if depthwise else [r, s, c])

        def reference(x, w):
            x = np.pad(x, [(each, each) for each in margins]).transpose([*map(layout.index, "NHWC")])
            views = sliding_window_view(x, (window, window), (1, 2))[:, ::step, ::step]
            y = np.einsum("nhwcrs,rscf->nhwc" if depthwise else "nhwcrs,rscf->nhwf", views, w, optimize=True)
            return np.maximum(y, 0).transpose([*map("NHWC".index, layout)])

        shape = {"N": n, "H": (height - 1) // step + 1, "W": (width - 1) // step + 1, "C": filters}
        return [x, w, topi.nn.relu(te.compute([*map(shape.get, layout)], lambda *i: element(*i)))], reference

    CASES[name] = make


convolution("conv_3", 3, 1)
convolution("conv_3_nchw", 3, 1, "NCHW")
convolution("conv_5_strided", 5, 2)
convolution("conv_1_strided", 1, 2, "NCHW")
convolution("depthwise", 3, 1, depthwise=True)
convolution("depthwise_nchw", 3, 2, "NCHW", depthwise=True)


@case
def transposed_convolution(a, b, c, d):
    x, w = te.placeholder((a, b, c, d)), te.placeholder((b, 5, 4, 4))

    def reference(x, w):
        full = np.zeros((a, 5, 2 * c + 2, 2 * d + 2))
        for u, v in np.ndindex(4, 4):
            full[:, :, u : u + 2 * c : 2, v : v + 2 * d : 2] += np.einsum("ncyx,cf->nfyx", x, w[:, :, u, v])
        return full[:, :, 1:-1, 1:-1]

    return [x, w, topi.nn.conv2d_transpose_nchw(x, w, (2, 2), 1, "float32", (0, 0))], reference
