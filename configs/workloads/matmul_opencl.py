"""A tiled matmul in OpenCL. The space holds the tiles that divide n."""

import numpy as np

from tunefarm import OpenCLKernel, Space, Workload


def inputs(rng, n=1024):
    a, b = (rng.uniform(-1, 1, (n, n)).astype("float32") for _ in range(2))
    return [a, b, np.empty((n, n), "float32"), np.int32(n)]


def space(n):
    def tiles_fit(c):
        rows, columns = c["ITEMS_I"] * c["ROWS"], c["ITEMS_J"] * c["WIDTH"]
        return columns <= 128 and not any(n % tile for tile in (rows, columns, c["DEPTH"]))

    return Space(
        {
            "ITEMS_I": [8, 2, 4, 16],
            "ITEMS_J": [8, 2, 4, 16],
            "ROWS": [1, 2, 4, 8],
            "WIDTH": [2, 4, 8, 16],
            "DEPTH": [8, 16, 32],
        },
        where=tiles_fit,
    )


workload = Workload(
    name="matmul_opencl",
    kernel=OpenCLKernel(
        "matmul_opencl.cl",
        global_size=lambda n, ROWS, WIDTH: (n // WIDTH, n // ROWS),
        local_size=lambda ITEMS_I, ITEMS_J: (ITEMS_J, ITEMS_I),
    ),
    space=space,
    inputs=inputs,
    outputs=[2],
    reference=lambda a, b, c, n: [a @ b],
    flops=lambda n: 2 * n**3,
)
