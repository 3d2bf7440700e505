"""What the readers of other tools' records share."""

import contextlib
import math
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from tunefarm.records.lines import Confirmation, WorkloadInfo
from tunefarm.records.naming import value_text
from tunefarm.records.results import Config, MeasureResult
from tunefarm.records.status import Cause, MeasureErrorNo, Stage

# AutoTVM writes a failure as 1e9 seconds, auto_scheduler and MetaSchedule as 1e10.
_SMALLEST_SENTINEL = 1e9
_ERROR_SCORE = 1e20  # What older releases of Kernel Tuner give a failure.
_EXPLANATIONS: dict[int, tuple[Stage | None, Cause | None]] = {
    MeasureErrorNo.INSTANTIATION_ERROR: (Stage.INSTANTIATE, Cause.INVALID_CONFIG),
    MeasureErrorNo.COMPILE_HOST: (Stage.BUILD, Cause.COMPILE_ERROR),
    MeasureErrorNo.COMPILE_DEVICE: (Stage.BUILD, Cause.COMPILE_ERROR),
    MeasureErrorNo.RUNTIME_DEVICE: (Stage.RUN, None),
    MeasureErrorNo.WRONG_ANSWER: (Stage.CHECK, Cause.MISMATCH),
    MeasureErrorNo.BUILD_TIMEOUT: (Stage.BUILD, Cause.TIMEOUT),
    MeasureErrorNo.RUN_TIMEOUT: (Stage.RUN, Cause.TIMEOUT),
    MeasureErrorNo.UNKNOWN_ERROR: (None, None),
}

# Costs, error number, seconds spent and Unix time, as AutoTVM and auto_scheduler store them.
TvmResult = tuple[list[float], int, float, float]


class Record(NamedTuple):
    """A trial that still lacks its id."""

    workload: WorkloadInfo
    config: Config
    result: MeasureResult
    recipe: dict[str, Any]
    id: str = ""  # Only where a confirmation names it.
    confirmation: Confirmation | None = None  # It follows this trial.


def is_time(seconds: float) -> bool:
    return 0 < seconds < _SMALLEST_SENTINEL


def result_of(
    costs: Sequence[float], error_no: int = 0, spent: float = 0.0, timestamp: float = 0.0
) -> MeasureResult:
    """The mean of `costs`, or a failure if the number or any cost says so."""
    spent, timestamp = (value if 0 <= value < math.inf else 0.0 for value in (spent, timestamp))
    if error_no == 0 and costs and all(map(is_time, costs)):
        mean = math.fsum(costs) / len(costs)
        return MeasureResult(costs=tuple(costs), seconds=mean, all_cost=spent, timestamp=timestamp)
    number = MeasureErrorNo(error_no) if error_no in _EXPLANATIONS else MeasureErrorNo.UNKNOWN_ERROR
    stage, cause = _EXPLANATIONS[number]
    return MeasureResult(
        error_no=number,
        all_cost=spent,
        timestamp=timestamp,
        stage=stage.value if stage else None,
        cause=cause.value if cause else None,
    )


def untimed(scores: dict[str, float], spent: float, timestamp: float) -> MeasureResult:
    """A success that was judged by something other than time."""
    meters: dict[str, tuple[float, ...]] = {
        name: (value,) for name, value in scores.items() if abs(value) < _ERROR_SCORE
    }
    if not meters:
        return result_of((), 0, spent, timestamp)
    return MeasureResult(meters=meters, all_cost=spent if 0 <= spent < math.inf else 0.0, timestamp=timestamp)


def metrics_of(values: dict[str, Any], result: MeasureResult) -> dict[str, float]:
    """Those of a record's further values that can be ranked by."""
    return {
        name: value
        for name, value in values.items()
        if result.ok and _is_number(value) and abs(value) < _ERROR_SCORE
    }


def unix_time(iso_text: Any) -> float:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        return datetime.fromisoformat(iso_text).timestamp()
    return 0.0


def add_knob(config: Config, name: str, value: Any) -> None:
    """Stores `value` as numbers, strings and lists of numbers, over several knobs if it is nested."""
    if isinstance(value, list) and not all(map(_is_number, value)):
        for position, item in enumerate(value):
            add_knob(config, f"{name}.{position}", item)
    elif isinstance(value, dict):
        for key, item in value.items():
            add_knob(config, f"{name}.{key}", item)
    elif isinstance(value, bool):
        config[name] = int(value)
    else:
        config[name] = value if isinstance(value, list) or _is_number(value) else str(value)


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def unused_name(config: Config, name: str) -> str:
    """`name`, numbered if it is taken."""
    return f"{name}#{sum(key.partition('#')[0] == name for key in config) + 1}" if name in config else name


def tensor_text(dtype: str, shape: Iterable[Any]) -> str:
    return ("x".join(map(value_text, shape)) or "scalar") + ("" if dtype == "float32" else f":{dtype}")
