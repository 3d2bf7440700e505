"""Races libraries against onnxruntime, OpenVINO, NumPy and the core's peak, in one process and on the same
arrays.
"""

import json
import math
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from benchkit import Peak
from time_export import aligned, exported_call
from vendor_operators import Operator, onnxruntime_call, openvino_call

SAMPLE_SECONDS = 0.002
PAUSE_SECONDS = 0.15  # One library's threads spin on after a call, and would slow the next library's.
TOLERANCES = {"float16": 2e-3, "float32": 1e-4, "float64": 1e-6}  # Of the largest answer.

Call = Callable[[], object]


def race(calls: dict[str, Call], threads: int, seconds: float) -> dict[str, float]:
    """The least time for a call of each, from short samples taken in turns."""
    least = dict.fromkeys(calls, math.inf)
    clock = time.thread_time if threads == 1 else time.perf_counter  # The first ignores other processes.
    deadline, rounds = time.monotonic() + seconds, 0
    while rounds < 5 or time.monotonic() < deadline:
        rounds += 1
        for name, call in calls.items():
            time.sleep(PAUSE_SECONDS if threads > 1 else 0)
            call()
            for _ in range(1 if threads == 1 else 8):
                count, began = max(int(SAMPLE_SECONDS / least[name]), 1), clock()
                for _ in range(count):
                    call()
                least[name] = min(least[name], (clock() - began) / count)
    return least


def drawn(tensor: Any, rng: np.random.Generator) -> NDArray[Any]:
    array = aligned(tuple(map(int, tensor.shape)), str(tensor.dtype))
    # With larger bytes, onnxruntime's sums of two products saturate on a CPU without VNNI.
    low = 0 if array.dtype.kind == "u" else -64
    is_float = array.dtype.kind == "f"
    array[...] = rng.standard_normal(array.shape) if is_float else rng.integers(low, low + 128, array.shape)
    return array


def peak_calls(peak: Peak, operator: Operator, arrays: list[NDArray[Any]]) -> dict[str, Call]:
    source = aligned((sum(each.nbytes for each in arrays[:-1]),), "uint8")
    source[:] = 1  # Pages that were never written would all be one page.
    return {
        "memory": peak.memory(source, arrays[-1]),
        "arithmetic": peak.arithmetic(operator.multiply_adds, arrays[0].dtype.kind == "f"),
    }


def _call_of(name: str, library: Path, arrays: list[NDArray[Any]]) -> Call:
    """An export is called as from C. The first trial is a bare function, which is told when to pack."""
    if name == "export":
        return exported_call(str(library), arrays)
    main, packs = (
        tvm.runtime.load_module(str(library))["main"],
        json.loads(library.with_name("packs.json").read_text()),
    )
    tensors = [
        *map(tvm.runtime.from_dlpack, arrays),
        *(tvm.runtime.empty(shape, dtype) for _, dtype, shape in packs),
    ]
    if packs:
        main(*tensors, 1)
    return partial(main, *tensors, *[0] * bool(packs))


def least_times(
    operator: Operator, libraries: dict[str, Path], threads: int, seconds: float
) -> dict[str, float]:
    """Of every contender. All read the same inputs, and must write the same answer to the same output."""
    rng = np.random.default_rng(0)
    *inputs, output = arrays = [drawn(tensor, rng) for tensor in operator.tensors()]
    calls: dict[str, Call] = {
        "onnxruntime": onnxruntime_call(operator, inputs, output, threads),
        "OpenVINO": openvino_call(operator, inputs, output, threads),
    }
    calls |= {name: _call_of(name, path, arrays) for name, path in libraries.items()}
    if operator.blas:
        right = inputs[1].swapaxes(-1, -2) if operator.blas == "transposed" else inputs[1]
        calls["blas"] = partial(np.matmul, inputs[0], right, out=output)
    with threadpool_limits(threads):
        calls["onnxruntime"]()
        expected = output.copy()
        allowed = TOLERANCES.get(expected.dtype.name, 0) * np.abs(expected).max()
        for name, call in calls.items():
            output[...] = 111
            call()
            np.testing.assert_allclose(output, expected, rtol=0, atol=allowed, err_msg=name)
        if threads == 1:
            one = [aligned((1,), "float32") for _ in range(2)]
            for peer, maker in (("onnxruntime", onnxruntime_call), ("OpenVINO", openvino_call)):
                calls[f"{peer}'s call"] = maker(Operator(((1,),), lambda x: x, "Relu"), one[:1], one[1])
            calls |= peak_calls(Peak(libraries["first"].parents[1]), operator, arrays)
        return race(calls, threads, seconds)
