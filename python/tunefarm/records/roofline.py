"""The roofline: a kernel takes at least as long as its arithmetic, and as moving its arguments once."""

import math
import re
from dataclasses import dataclass

from tunefarm.records.lines import WorkloadInfo

# The arithmetic that arrays of each type are computed in.
_ARITHMETIC = {
    **dict.fromkeys(("float32", "float16", "bfloat16"), "float32"),
    **dict.fromkeys(("int8", "uint8"), "int8"),
    "float64": "float64",
}
# Beyond the upper share, a kernel does less work than is counted, so the bound says nothing of it.
_NEAR_SHARES = (0.9, 1.03)


@dataclass(frozen=True)
class Bound:
    """`share` is that of a measured time, if one was given: 1 means that nothing is left to gain."""

    seconds: float
    limited_by: str  # arithmetic or memory
    flops: float
    bytes: int
    peak_flops_per_second: float
    peak_bytes_per_second: float
    share: float | None = None


def can_be_bounded(info: WorkloadInfo) -> bool:
    return bool(info.flops and _kinds_of_arithmetic(info)) and not info.is_whole_range


def bound_of(info: WorkloadInfo, seconds: float | None = None) -> Bound | None:
    """None unless the workload's operations and its device's peaks are known."""
    if not (info.flops and info.peaks and info.peaks.bytes_per_second):
        return None
    arithmetic = max(
        (info.peaks.flops_per_second.get(each, 0) for each in _kinds_of_arithmetic(info)), default=0
    )
    size = sum(math.prod(shape) * _bytes_in(dtype) for dtype, shape in info.arguments if shape)
    # Warm arguments stay in whichever cache holds them. Rounding their size down keeps the bound a bound.
    rates = info.peaks.bytes_per_second
    first = len(rates) - 1 if info.cold else max(sum(held <= size for held, _ in rates) - 1, 0)
    memory = max(rate for _, rate in rates[first:])
    if not (size and arithmetic > 0 and memory > 0):
        return None
    least, limit = max((info.flops / arithmetic, "arithmetic"), (size / memory, "memory"))
    return Bound(least, limit, info.flops, size, arithmetic, memory, least / seconds if seconds else None)


def is_near(bound: Bound | None, seconds: float | None) -> bool:
    return bool(bound and seconds and _NEAR_SHARES[0] <= bound.seconds / seconds <= _NEAR_SHARES[1])


def _kinds_of_arithmetic(info: WorkloadInfo) -> set[str]:
    return {_ARITHMETIC[dtype] for dtype, shape in info.arguments if shape and dtype in _ARITHMETIC}


def _bytes_in(dtype: str) -> int:
    return math.ceil(int(bits[0]) / 8) if (bits := re.search(r"\d+", dtype)) else 1
