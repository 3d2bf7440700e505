"""Squared distances between points, in NumPy: tunefarm tune configs/workloads/distances_numpy.py"""

import numpy as np

from tunefarm import PythonKernel, Space, Workload


def by_differences(x, y):
    return ((x[:, None] - y[None]) ** 2).sum(axis=2)


def by_einsum(x, y):
    differences = x[:, None] - y[None]
    return np.einsum("ijk,ijk->ij", differences, differences)


def by_product(x, y):
    x, y = x - y[0], y - y[0]  # Far from the origin, the three terms would cancel.
    return (x * x).sum(axis=1)[:, None] + (y * y).sum(axis=1) - 2 * x @ y.T


def make(method, rows):
    distances = {"differences": by_differences, "einsum": by_einsum, "product": by_product}[method]

    def run(x, y, out):
        for start in range(0, len(x), rows):
            out[start : start + rows] = distances(x[start : start + rows], y)

    return run


def inputs(rng, n=256, dimensions=32):
    x, y = rng.standard_normal((2, n, dimensions), dtype="float32")
    return [x, y, np.empty((n, n), "float32")]


workload = Workload(
    name="distances",
    kernel=PythonKernel(make),
    space=Space({"method": ["differences", "einsum", "product"], "rows": [1, 4, 16, 64, 256]}),
    inputs=inputs,
    outputs=[2],
    reference=lambda x, y, out: [by_differences(x.astype("float64"), y)],
)
