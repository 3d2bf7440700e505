"""Kernels that were written without sight of the checker. KERNELS is as in kernels.py."""

from pathlib import Path

import ml_dtypes
import numpy as np

from tunefarm import CKernel, PythonKernel, Space, TirKernel, Workload

KERNELS = []


def add(name, variant, label, why, kernel, inputs, reference):
    workload = Workload(name, kernel, Space({"KERNEL": [variant]}), inputs, reference=reference)
    KERNELS.append((workload, {"KERNEL": variant}, label, why))


def c(arrays):
    return CKernel(Path(__file__).with_name("blind.c"), flags=[f"-DARRAYS={arrays}"])


def python(function):
    return PythonKernel(lambda KERNEL: function)


def tir(make):
    return TirKernel(make, lambda schedule, config: None)


def normal(dtype, *shapes):
    return lambda rng: [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def half_matmul():
    from tvm import te

    a, b = te.placeholder((16, 64), "float16"), te.placeholder((64, 16), "float16")
    k = te.reduce_axis((0, 64))
    return [a, b, te.compute((16, 16), lambda i, j: te.sum(a[i, k] * b[k, j], k))]


def zero_padded_pool():
    from tvm import te

    x, k = te.placeholder((8, 512), "float32"), te.reduce_axis((0, 3))
    padded = te.compute((8, 514), lambda i, j: te.if_then_else(te.all(j >= 1, j < 513), x[i, j - 1], 0.0))
    return [x, te.compute((8, 512), lambda i, j: te.max(padded[i, j + k], k))]


def scaled_mean():
    from tvm import te

    x, k = te.placeholder((32, 96), "bfloat16"), te.reduce_axis((0, 96))
    sums = te.compute((32,), lambda i: te.sum(x[i, 95 - k].astype("float32") * (1 / 96), k))
    return [x, te.compute((32,), lambda i: sums[i].astype("bfloat16"))]


def pooled(x):
    padded = np.pad(x, ((0, 0), (1, 1)), constant_values=-np.inf)
    return np.lib.stride_tricks.sliding_window_view(padded, 3, 1).max(2)


def mean_square(x):
    return (x * x).mean(1, keepdims=True)


add(
    "long_layer_norm",
    "unbiased",
    "wrong",
    "every answer is 1/8192 too small, which is 2,048 u",
    c(2),
    normal("float32", (4, 4096), (4, 4096)),
    lambda x, _: [(x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)],
)
add(
    "eighth",
    "by_shift",
    "wrong",
    "x = -1 gives -1 and not 0",
    c(2),
    lambda rng: [rng.integers(-1000, 1000, 4096, "int32"), np.zeros(4096, "int32")],
    lambda x, _: [np.trunc(x / 8).astype("int32")],
)
add(
    "norm_float64",
    "single_root",
    "wrong",
    "a sum of 2 gives a root that is 2e-8 off, which is 2^27 u",
    c(2),
    normal("float64", (64, 64), 64),
    lambda x, _: [np.sqrt((x * x).sum(1))],
)
add(
    "rms_norm",
    "epsilon_outside_root",
    "wrong",
    "a row of 0.1 is 4e-5 off, which is 670 u",
    python(lambda x: x / (np.sqrt(mean_square(x)) + 1e-6)),
    lambda rng: [rng.standard_normal((16, 256), "float32") / 10],
    lambda x: [x / np.sqrt(mean_square(x) + 1e-6)],
)
add(
    "argmax_int8",
    "last_of_equals",
    "wrong",
    "one row in 64 has its maximum twice, and then gives the later place",
    python(lambda x: x.shape[1] - 1 - x[:, ::-1].argmax(1)),
    lambda rng: [rng.integers(-128, 128, (16, 8), "int8")],
    lambda x: [x.argmax(1)],
)
add(
    "short_matmul_float16",
    "narrow_total",
    "wrong",
    "terms of 2048 and 63 ones give 2048",
    tir(half_matmul),
    normal("float16", (16, 64), (64, 16), (16, 16)),
    lambda a, b, _: [a.astype("float64") @ b.astype("float64")],
)
add(
    "max_pool",
    "pads_with_zero",
    "wrong",
    "a row that begins with -1, -1 gives 0, and one draw in three has such an end",
    tir(zero_padded_pool),
    lambda rng: [rng.standard_normal((8, 512), "float32") + 1, np.zeros((8, 512), "float32")],
    lambda x, _: [pooled(x)],
)
add(
    "three_taps",
    "winograd",
    "right",
    "an exact identity, which errs by 7 u of sum |x| times sum |w| at most",
    c(3),
    normal("float32", 4098, 3, 4096),
    lambda x, w, _: [np.correlate(x, w)],
)
add(
    "long_filter",
    "fourier",
    "right",
    "it errs by about u log n of the answer's norm",
    python(lambda x, w: np.fft.irfft(np.fft.rfft(x, 2048) * np.fft.rfft(w, 2048))[:1280]),
    normal("float64", 1024, 257),
    lambda x, w: [np.convolve(x, w)],
)
add(
    "mean_bfloat16",
    "scales_each_term",
    "right",
    "97 roundings in float32 cost far less than the one to bfloat16",
    tir(scaled_mean),
    normal(ml_dtypes.bfloat16, (32, 96), 32),
    lambda x, _: [x.astype("float64").mean(1)],
)
