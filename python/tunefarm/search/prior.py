"""A first guess at which CPU programs are fast: those near the analytic choice, or with good tiles.

It only steers where a search begins. Results soon outweigh it.
"""

import math
from collections.abc import Sequence

from tunefarm.kernels.task import Task
from tunefarm.kernels.tir.generated import is_generated
from tunefarm.kernels.tir.space import ScheduleSpace
from tunefarm.records.results import Config

_SPATIAL_LEVELS, _REDUCTION_LEVELS = 4, 2  # MetaSchedule tiles a CPU loop nest as SSRSRS.
_ACCUMULATORS_TO_HIDE_LATENCY = 8
_STEPS_TO_PAY_FOR_LOADING = 16
_KEPT_BY_A_CHANGE = 0.85  # Of the speed, for each knob that leaves its analytic value.


def cpu_prior(task: Task, configs: Sequence[Config]) -> list[float]:
    """A share of peak speed for each; all 0 where the guess does not apply."""
    if not isinstance(task.space, ScheduleSpace) or task.problem.device_type != "cpu":
        return [0.0] * len(configs)
    features = task.problem.cpu_features
    vector_bytes = 64 if "avx512f" in features else 32 if "avx" in features else 16
    registers = 32 if "avx512f" in features or task.problem.machine == "aarch64" else 16
    bits = int("".join(filter(str.isdigit, task.problem.arguments[-1].dtype.split("_")[0])) or 8)
    lanes, first = max(vector_bytes * 8 // bits, 1), task.space.first or {}
    return [
        _KEPT_BY_A_CHANGE ** sum(value != first.get(name) for name, value in config.items())
        if is_generated(config)
        else _share_of_peak(config, lanes, registers)
        for config in configs
    ]


def _share_of_peak(config: Config, lanes: int, registers: int) -> float:
    tilings = [value for value in config.values() if isinstance(value, list)]
    spatial = [tiling for tiling in tilings if len(tiling) == _SPATIAL_LEVELS]
    if not spatial:
        return 0.0
    # The innermost tile of the last axis is vectorised; with the others it should fill the registers.
    width = spatial[-1][-1]
    vectors = math.ceil(width / lanes)
    rows = math.prod(tiling[-1] for tiling in spatial[:-1])
    accumulators = rows * vectors
    steps = math.prod(tiling[-1] for tiling in tilings if len(tiling) == _REDUCTION_LEVELS)
    filled = width / (vectors * lanes)
    busy = min(accumulators / _ACCUMULATORS_TO_HIDE_LATENCY, 1) ** 0.5
    spills = min((registers - 2) / accumulators, 1) ** 1.5
    reuse = min(accumulators / (rows + vectors) / 1.5, 1) ** 0.5
    held = min(steps / _STEPS_TO_PAY_FOR_LOADING, 1) ** 0.4
    # Accumulators stay in registers only if the loop over them is unrolled.
    unrolled = 1.0 if config.get("unroll", rows) >= rows or rows == 1 else 0.6
    return float(filled * busy * spills * reuse * held * unrolled)
