"""One problem, with six rival sources beside it. See docs/candidates.md."""

import numpy as np

from tunefarm import CKernel, Workload


def inputs(rng, n=4099):
    return [rng.random(n, dtype="float32"), np.empty(n, "float32"), np.int32(n)]


workload = Workload("squares", CKernel("squares.c"), inputs=inputs, reference=lambda x, y, n: [x * x])
