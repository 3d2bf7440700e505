"""A plain loop between two CUDA events, on an exported kernel or on cuBLAS. It prints a call's seconds.

It shares no timing code with tunefarm. Usage: gpu_event_loop.py kernel.so [SCALAR...] | cublas N
"""

import ctypes
import json
import math
import statistics
import sys
from ctypes import byref, c_float, c_size_t, c_void_p
from pathlib import Path

import numpy as np

from tunefarm.tvm_api import runtime

CALLS, ROUNDS, HOST_TO_DEVICE = 100, 15, 1


def call(library, name, *arguments):
    if code := getattr(library, name)(*arguments):
        raise SystemExit(f"{name} gave error {code}.")


def on_device(cuda, dtype, shape):
    data = np.random.default_rng(0).random(math.prod(shape)).astype(dtype)
    call(cuda, "cudaMalloc", byref(address := c_void_p()), c_size_t(data.nbytes))
    call(
        cuda,
        "cudaMemcpyAsync",
        address,
        c_void_p(data.ctypes.data),
        c_size_t(data.nbytes),
        HOST_TO_DEVICE,
        None,
    )
    call(cuda, "cudaStreamSynchronize", None)
    return address


def exported(cuda, path, *scalars):
    function, given = runtime.load_module(path)["main"], map(json.loads, scalars)
    arguments = [
        next(given)
        if (shape := each["shape"]) is None
        else runtime.tensor_at(
            on_device(cuda, each["dtype"], shape).value, each["dtype"], shape, runtime.gpu(0)
        )
        for each in json.loads(Path(f"{path}.json").read_text())["arguments"]
    ]
    return lambda: function(*arguments)


def cublas(cuda, n):
    """Its default mode keeps float32 products in float32, as our matmul does."""
    library, one, zero = ctypes.CDLL("libcublas.so.13"), c_float(1), c_float(0)
    call(library, "cublasCreate_v2", byref(handle := c_void_p()))
    a, b, c = (on_device(cuda, "float32", (n, n)) for _ in range(3))
    return lambda: call(
        library, "cublasSgemm_v2", handle, 0, 0, n, n, n, byref(one), b, n, a, n, byref(zero), c, n
    )


def main(what, *words):
    cuda = runtime.cuda_runtime()
    call(cuda, "cudaSetDevice", 0)
    launch = cublas(cuda, int(words[0])) if what == "cublas" else exported(cuda, what, *words)
    start, stop, milliseconds, samples = c_void_p(), c_void_p(), c_float(), []
    for event in (start, stop):
        call(cuda, "cudaEventCreate", byref(event))
    for _ in range(ROUNDS):
        call(cuda, "cudaEventRecord", start, None)
        for _ in range(CALLS):
            launch()
        call(cuda, "cudaEventRecord", stop, None)
        call(cuda, "cudaEventSynchronize", stop)
        call(cuda, "cudaEventElapsedTime", byref(milliseconds), start, stop)
        samples.append(milliseconds.value / 1000 / CALLS)
    print(statistics.median(samples))


if __name__ == "__main__":
    main(*sys.argv[1:])
