"""A tiled matrix product in C: tunefarm tune configs/workloads/matmul_c.py --trials 100"""

import numpy as np

from tunefarm import CKernel, Space, Workload


def inputs(rng, n=256):
    a, b = rng.uniform(-1, 1, (2, n, n)).astype("float32")
    return [a, b, np.empty((n, n), "float32"), np.int32(n)]


workload = Workload(
    name="matmul_c",
    kernel=CKernel("matmul_c.c", flags=["-fopenmp-simd"]),
    # The first configuration is the untuned kernel that a speed-up is measured against.
    space=Space(
        {
            "TILE_I": [4, 16, 64, 256],
            "TILE_J": [16, 32, 64, 256],
            "TILE_K": [4, 16, 64, 256],
            "ROWS": [1, 2, 4, 8],
            "COLUMNS": [1, 4, 8, 16, 32, 64],
            "UNROLL": [1, 2, 4],
        },
        where=["ROWS <= TILE_I", "COLUMNS <= TILE_J", "ROWS * COLUMNS <= 256"],
    ),
    inputs=inputs,
    outputs=[2],
    reference=lambda a, b, c, n: [a.astype("float64") @ b],
    flops=lambda n: 2 * n**3,
)
