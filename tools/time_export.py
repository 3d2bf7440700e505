"""Prints the seconds that a call of an exported library takes, in a program with neither tunefarm nor TVM."""

import ctypes
import json
import math
import statistics
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

SAMPLE_SECONDS, SECONDS = 0.001, 0.3


def aligned(shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(dtype).reshape(shape)


def exported_call(library: str, arrays: list[NDArray[Any]]):
    """NAME_run on these arrays, after NAME_pack on the constants."""
    loaded, name, passed, pairs = ctypes.CDLL(library), Path(library).stem, list(arrays), []
    for at, each in enumerate(json.loads(Path(f"{library}.json").read_text())["arguments"]):
        if "packed_from" in each:
            passed[at] = aligned(each["shape"], "uint8")
            pairs += [arrays[at].ctypes, passed[at].ctypes]
    call = partial(loaded[f"{name}_run"], *(each.ctypes.data_as(ctypes.c_void_p) for each in passed))
    if (pairs and loaded[f"{name}_pack"](*pairs)) or call():
        raise RuntimeError(f"{library} returned an error.")
    return call


def seconds_per_call(library: str) -> float:
    described, rng = json.loads(Path(f"{library}.json").read_text())["arguments"], np.random.default_rng(0)
    arrays = [aligned(each["shape"], each["dtype"]) for each in (n.get("packed_from", n) for n in described)]
    for each in arrays:
        each[...] = rng.uniform(0, 4, each.shape)
    call, samples, deadline = exported_call(library, arrays), [1.0], time.monotonic() + SECONDS
    while len(samples) < 10 or time.monotonic() < deadline:
        count, began = max(int(SAMPLE_SECONDS / samples[-1]), 1), time.perf_counter()
        for _ in range(count):
            call()
        samples.append((time.perf_counter() - began) / count)
    return statistics.median(samples[2:])


if __name__ == "__main__":
    print(seconds_per_call(sys.argv[1]))
