"""Carrying what earlier logs learnt over to a new task: the same workload, or other sizes of it."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence

from tunefarm.records.code import has_code
from tunefarm.records.lines import Trial, WorkloadInfo
from tunefarm.records.results import Config, MeasureResult
from tunefarm.session.journal import LogLike, as_log
from tunefarm.support.errors import InputError

NEAREST_WORKLOADS = 3

Results = list[tuple[Config, MeasureResult]]


class EarlierLogs:
    """Read once, however many tasks ask."""

    def __init__(self, logs: Sequence[LogLike]) -> None:
        self._workloads: dict[str, WorkloadInfo] = {}
        self._results: dict[str, Results] = defaultdict(list)
        for log in map(as_log, logs):
            for line in log.lines():
                if isinstance(line, WorkloadInfo):
                    self._workloads[line.key] = line
                elif isinstance(line, Trial) and not has_code(line.config):
                    self._results[line.workload].append((line.config, line.result))

    def results_for(self, wanted: WorkloadInfo) -> list[Results]:
        """The trials of the workloads most like it, the nearest first: a list for each."""
        related = [
            info
            for info in self._workloads.values()
            if _family(info) == _family(wanted) and any(result.ok for _, result in self._results[info.key])
        ]
        related.sort(key=lambda info: _distance(info, wanted))
        return [self._results[info.key] for info in related[:NEAREST_WORKLOADS]]

    def require_any(self, wanted: Sequence[WorkloadInfo]) -> None:
        if wanted and not any(map(self.results_for, wanted)):
            held = sorted({info.name for info in self._workloads.values()})
            raise InputError(
                f"The warm-start logs have no successful trial of "
                f"{' or '.join(repr(info.name) for info in wanted[:10])} for a {wanted[0].target['kind']} "
                f"target. They hold: {', '.join(held[:10]) or 'nothing'}. "
                "Give a log of this workload, at any size."
            )


def _family(info: WorkloadInfo) -> tuple[object, ...]:
    # TVM numbers a model's functions, as in fused_matmul1_add2, and the numbers differ between models.
    name = re.sub(r"\d+(?=_|$)", "", info.name)
    return name, info.target.get("kind"), [len(shape) for _, shape in info.arguments]


def _distance(one: WorkloadInfo, other: WorkloadInfo) -> float:
    extents = [[extent for _, shape in info.arguments for extent in shape] for info in (one, other)]
    apart = sum(abs(math.log(max(a, 1) / max(b, 1))) for a, b in zip(*extents, strict=True))
    return apart + (one.target != other.target) + (one.name != other.name) / 10
