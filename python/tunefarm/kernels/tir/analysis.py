"""What a TIR function tells of itself: its arguments, its outputs, and a reference to check against."""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from tunefarm.checking.check import Array, is_inexact, numpy_dtype
from tunefarm.checking.problem import poisoned, random_tensor
from tunefarm.kernels.tir.compiler import cpu_features, ms, plain, tvm, tvm_ffi
from tunefarm.kernels.tir.schedules import Scheduler
from tunefarm.kernels.workload import Analysis
from tunefarm.records.results import Config
from tunefarm.support.errors import InputError


def analyse(scheduler: Scheduler, template: str | None, untuned: Config, has_reference: bool) -> Analysis:
    module = scheduler.module
    function = module["main"]
    tensors = _tensors(function)
    outputs = written_arguments(function)
    reference = unscheduled_reference(module, outputs)
    stored_hash, stored_module = plain(ms.database.Workload(scheduler.original).as_json())
    return Analysis(
        identity=(plain(module.script()), template),
        space=scheduler.space(),
        baseline=untuned,
        inputs=lambda rng: sound_inputs(
            rng, tensors, outputs, None if has_reference else reference, may_index(function)
        ),
        outputs=outputs,
        reference=reference,
        reduction_length=reduction_length(function),
        flops=estimate_flops(module),
        module=(stored_hash, stored_module),
        cpu_features=cpu_features(scheduler.target),
    )


def nodes(root: Any, kind: type) -> list[Any]:
    found: list[Any] = []
    tvm_ffi.structural_walk(root, (kind, found.append))
    return found


def written_arguments(function: Any) -> list[int]:
    written = [store.buffer for store in nodes(function.body, tvm.tirx.BufferStore)]
    written += [region.source for block in nodes(function.body, tvm.s_tir.SBlock) for region in block.writes]
    return [index for index, parameter in enumerate(function.params) if any(map(parameter.same_as, written))]


def may_index(function: Any) -> bool:
    """Whether a value read from memory may become an address or a loop's bound."""
    body, load = function.body, tvm.ir.expr.TensorLoad
    if nodes(body, tvm.tirx.Bind) or nodes(body, tvm.tirx.While) or nodes(body, tvm.tirx.Evaluate):
        return True
    places = [
        index for kind in (load, tvm.tirx.BufferStore) for each in nodes(body, kind) for index in each.indices
    ]
    places += [bound for loop in nodes(body, tvm.tirx.For) for bound in (loop.min, loop.extent)]
    places += [value for each in nodes(body, tvm.s_tir.SBlockRealize) for value in each.iter_values]
    return any(nodes(place, load) for place in places)


def reduction_length(function: Any) -> int:
    """How many terms may be summed into one element, over all stages."""
    lengths: dict[int, int] = defaultdict(lambda: 1)
    for number, block in enumerate(nodes(function.body, tvm.s_tir.SBlock)):
        for axis in block.iter_vars:
            if axis.iter_type == axis.CommReduce and isinstance(axis.dom.extent, tvm.tirx.IntImm):
                lengths[number] *= int(axis.dom.extent)
    return max(sum(lengths.values()), 1)


def unscheduled_reference(module: Any, outputs: list[int]) -> Callable[..., list[Array]]:
    """Runs the function as it was written, on this machine's CPU."""
    compiled = cache(lambda: tvm.tirx.build(module, "llvm")["main"])
    answers: dict[int, list[Array]] = {}

    def reference(*arrays: Array) -> list[Array]:
        # A naive loop nest is slow, and choosing the inputs has already run it on these.
        key = hash(tuple(array.tobytes() for array in arrays))
        if key not in answers:
            tensors = [tvm.runtime.tensor(array) for array in arrays]
            compiled()(*tensors)
            answers[key] = [tensors[index].numpy() for index in outputs]
        return answers[key]

    return reference


def sound_inputs(
    rng: np.random.Generator,
    tensors: list[tuple[str, tuple[int, ...]]],
    outputs: list[int],
    reference: Callable[..., list[Array]] | None,
    indexing: bool = True,
) -> list[Array]:
    """Random arguments. Floats take both signs, unless a root or a log would then give NaN."""
    # An integer may index any axis of any argument.
    index_bound = min((extent for _, shape in tensors for extent in shape), default=1)
    arrays = [random_tensor(rng, numpy_dtype(dtype), shape, index_bound) for dtype, shape in tensors]
    if (
        not indexing
    ):  # One axis of extent 1 would leave nothing but zeros, which check nothing and divide badly.
        arrays = [
            np.asarray(rng.integers(1, 12, each.shape)).astype(each.dtype)
            if each.dtype.kind in "iu"
            else each
            for each in arrays
        ]
    if reference is None:
        return arrays

    def is_finite(arguments: list[Array]) -> bool:
        return all(np.isfinite(answer.astype(np.float64)).all() for answer in reference(*arguments))

    if is_finite(
        [poisoned(each) if index in outputs else each for index, each in enumerate(arrays)]
    ) or is_finite(arrays):
        return arrays
    return [
        (np.abs(each) * 0.5 + 0.5).astype(each.dtype) if is_inexact(each.dtype.name) else each
        for each in arrays
    ]


def _tensors(function: Any) -> list[tuple[str, tuple[int, ...]]]:
    tensors = []
    for parameter in function.params:
        shape = getattr(parameter.ty, "shape", None)
        if shape is None:
            raise InputError(
                f"Parameter {parameter.name!r} is not a buffer. Make it a size of make_func instead."
            )
        if not all(isinstance(extent, tvm.tirx.IntImm) and int(extent) > 0 for extent in shape):
            raise InputError(
                f"Buffer {parameter.name!r} has the shape {list(shape)}. Give it fixed extents above zero."
            )
        tensors.append((str(parameter.dtype), tuple(map(int, shape))))
    return tensors


def estimate_flops(module: Any) -> float | None:
    try:
        flops = float(tvm.s_tir.analysis.estimate_tir_flops(module))
    except (RuntimeError, TypeError, ValueError):  # It cannot count loops of variable extent.
        return None
    return flops if math.isfinite(flops) and flops > 0 else None
