"""A C project with its compiler's flags: tunefarm tune blur.py"""

import numpy as np

from tunefarm import CKernel, Space, Workload


def inputs(rng, n=512):
    return [rng.random((n, n), "float32"), np.empty((n, n), "float32"), np.int32(n), np.int32(n)]


workload = Workload(
    name="blur",
    kernel=CKernel(
        ["blur.c", "rows.c"],
        function="blur",
        flags=lambda OPT, UNROLL, RECIPROCAL: [
            "-Iinclude",
            OPT,
            "-funroll-loops" if UNROLL else "",
            "-freciprocal-math" if RECIPROCAL else "",
        ],
    ),
    # With no reference=, the first configuration's answers are the right ones.
    space=Space(
        {
            "OPT": ["-O2", "-Os", "-O3"],
            "UNROLL": [False, True],
            "RECIPROCAL": [False, True],
            "BAND": [512, 64, 8],
        }
    ),
    inputs=inputs,
    outputs=[1],
)
