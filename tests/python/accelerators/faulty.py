"""An OpenCL kernel with a knob for each way of going wrong."""

import numpy as np

from tunefarm import OpenCLKernel, Space, Workload

workload = Workload(
    name="faulty",
    kernel=OpenCLKernel("faulty.cl", global_size=lambda n: n, local_size=lambda GROUP: GROUP),
    space=Space({"MODE": list(range(10)), "GROUP": [16, 1 << 14, 7]}),
    inputs=lambda rng, n=1 << 14: [rng.random(n, dtype="float32"), np.empty(n, "float32"), np.int32(n)],
    outputs=[1],
    reference=lambda x, y, n: [2 * x],
)
