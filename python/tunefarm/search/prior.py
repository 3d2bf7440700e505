"""A first guess at which CPU programs are fast: those near the analytic choice, or with good tiles.

It counts like any other source: by how well it has ranked the results so far.
"""

import math

import numpy as np

from tunefarm.kernels.task import Task
from tunefarm.kernels.tir.generated import is_generated
from tunefarm.kernels.tir.space import ScheduleSpace
from tunefarm.records.results import Config
from tunefarm.search.features import Encoded
from tunefarm.search.surrogate import Vector
from tunefarm.search.transfer import USUAL_TRUST

_SPATIAL_LEVELS, _REDUCTION_LEVELS = 4, 2  # MetaSchedule tiles a CPU loop nest as SSRSRS.
_ACCUMULATORS_TO_HIDE_LATENCY = 8
_STEPS_TO_PAY_FOR_LOADING = 16
_KEPT_BY_A_CHANGE = 0.85  # Of the speed, for each knob that leaves its analytic value.


class CpuPrior:
    trust = USUAL_TRUST

    def __init__(self, task: Task, first: Config) -> None:
        features = task.problem.cpu_features
        vector_bytes = 64 if "avx512f" in features else 32 if "avx" in features else 16
        bits = int("".join(filter(str.isdigit, task.problem.arguments[-1].dtype.split("_")[0])) or 8)
        self._registers = 32 if "avx512f" in features or task.problem.machine == "aarch64" else 16
        self._lanes, self._first = max(vector_bytes * 8 // bits, 1), first

    @classmethod
    def of(cls, task: Task) -> "CpuPrior | None":
        """None where the guess does not apply."""
        is_cpu = task.problem.device_type == "cpu" and task.info.objective.is_time
        return cls(task, task.space.first or {}) if is_cpu and isinstance(task.space, ScheduleSpace) else None

    def scores(self, candidates: Encoded) -> Vector:
        """A share of peak speed for each."""
        return np.array(list(map(self._score, candidates.configs)), np.float64)

    def _score(self, config: Config) -> float:
        if is_generated(config):
            return float(
                _KEPT_BY_A_CHANGE ** sum(value != self._first.get(name) for name, value in config.items())
            )
        return _share_of_peak(config, self._lanes, self._registers)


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
