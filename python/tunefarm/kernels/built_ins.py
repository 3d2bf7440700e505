"""The built-in workloads, each checked against NumPy in double precision."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tunefarm.checking.check import Array
from tunefarm.kernels.tir.kernel import TirKernel
from tunefarm.kernels.workload import Workload
from tunefarm.tvm_api.operators import (
    batch_matmul,
    conv2d,
    dense_bias_relu,
    depthwise_conv2d,
    matmul,
    softmax,
)


def _windows(x: Array, kernel: int, stride: int) -> Array:
    pad = (kernel // 2, kernel // 2)
    padded = np.pad(x.astype(np.float64), [(0, 0), pad, pad, (0, 0)])
    return sliding_window_view(padded, (kernel, kernel), axis=(1, 2))[:, ::stride, ::stride]  # type: ignore[call-overload,no-any-return,unused-ignore]


def _convolved(x: Array, weights: Array, _: Array, *, stride: int) -> Any:
    return np.tensordot(_windows(x, len(weights), stride), weights, ([4, 5, 3], [0, 1, 2]))


def _convolved_by_channel(x: Array, weights: Array, _: Array, *, stride: int) -> Any:
    return np.einsum("nhwcij,ijc->nhwc", _windows(x, len(weights), stride), weights)


def _softmax(x: Array, _: Array) -> Any:
    power = np.exp(x.astype(np.float64))
    return power / power.sum(axis=1, keepdims=True)


_REFERENCES: dict[Callable[..., list[Any]], Callable[..., Any]] = {
    matmul: lambda a, b, _: a.astype(np.float64) @ b,
    batch_matmul: lambda a, b, _: a.astype(np.float64) @ b,
    dense_bias_relu: lambda x, w, bias, _: np.maximum(x.astype(np.float64) @ w + bias, 0),
    conv2d: _convolved,
    depthwise_conv2d: _convolved_by_channel,
    softmax: _softmax,
}
WORKLOADS = {
    make.__name__: Workload(make.__name__, TirKernel(make), reference=reference, inplace=())
    for make, reference in _REFERENCES.items()
}
