"""The fastest sigmoid within an error limit: tunefarm tune sigmoid.py --limit "error<=1e-4" """

import numpy as np

from tunefarm import CKernel, Space, Workload

workload = Workload(
    name="sigmoid",
    kernel=CKernel("sigmoid.c", flags=["-fno-trapping-math"]),
    space=Space({"DEGREE": range(8)}),  # 0 calls the C library.
    inputs=lambda rng, n=16384: [
        rng.uniform(-8, 8, n).astype("float32"),
        np.empty(n, "float32"),
        np.int32(n),
    ],
    outputs=[1],
    reference=lambda x, y, n: [1 / (1 + np.exp(-x.astype("float64")))],
    atol=0.03,  # Beyond this, a candidate is wrong, whatever the limit.
    metrics={"error": lambda outputs, expected: np.abs(outputs[0] - expected[0]).max()},
)
